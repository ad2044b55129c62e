"""Parses the verdicts and test reports that workers write."""
