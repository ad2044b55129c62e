"""A supervisor for AI coding agents. The Python API is in `buildbeat.api`."""
