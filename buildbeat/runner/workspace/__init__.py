"""Prepares a Run's worktree and runs setup."""
