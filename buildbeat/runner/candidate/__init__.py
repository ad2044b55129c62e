"""Turns a worker's changes into a candidate commit."""
