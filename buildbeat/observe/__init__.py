"""Probes of production systems, the bands that classify their results, and intent drafts."""
