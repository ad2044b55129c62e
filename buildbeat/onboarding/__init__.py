"""`init` and the demo."""
