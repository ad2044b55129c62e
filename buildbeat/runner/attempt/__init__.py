"""Performs one attempt of a step."""
