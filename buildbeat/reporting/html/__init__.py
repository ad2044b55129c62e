"""Renders reports as HTML."""
