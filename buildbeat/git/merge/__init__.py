"""Trial merges, and the detection of merged and reverted changes."""
