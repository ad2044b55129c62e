"""Commands that act on Works and the backlog."""
