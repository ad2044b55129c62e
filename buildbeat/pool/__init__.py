"""Assigns the agents of a pool to roles, and tracks their health."""
