"""Read-only views across Runs and Works."""
