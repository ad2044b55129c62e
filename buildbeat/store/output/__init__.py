"""A step's live output files and sealed logs."""
