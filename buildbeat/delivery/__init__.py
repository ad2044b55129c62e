"""Publishes candidates and reconciles pull requests. No other package can push or merge."""
