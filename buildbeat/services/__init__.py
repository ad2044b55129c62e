"""One function for each use case. The CLI and the Python API call only these."""
