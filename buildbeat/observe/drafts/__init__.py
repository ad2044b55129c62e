"""Intent drafts that failing probes create."""
