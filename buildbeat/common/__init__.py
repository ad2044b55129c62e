"""Errors, text, durations, atomic files and task groups, independent of Runs."""
