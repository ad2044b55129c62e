"""Creates, reads and resets checkouts."""
