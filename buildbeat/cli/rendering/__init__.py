"""Renders views as lines of text."""
