"""Decides what a Run does next. No I/O and no clock."""
