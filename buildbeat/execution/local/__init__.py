"""Processes on this machine: supervision, stall detection and the sandbox."""
