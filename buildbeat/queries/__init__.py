"""Read-only views of one Run. Never imports `runner`."""
