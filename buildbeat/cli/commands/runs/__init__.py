"""Commands that act on one Run."""
