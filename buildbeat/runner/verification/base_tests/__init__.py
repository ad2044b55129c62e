"""Runs the base's tests on a candidate that changed them."""
