"""Runs commands: the `Executor` protocol, their environment and their results."""
