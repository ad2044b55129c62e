"""The GitHub client: pull requests and CI checks."""
