"""`doctor`, `preflight` and the baseline check."""
