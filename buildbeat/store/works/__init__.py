"""A Work's artifacts, decisions and findings."""
