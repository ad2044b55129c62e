"""Executes one Run and records user decisions about it."""
