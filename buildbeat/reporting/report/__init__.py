"""The data of a Run's report and of the archive."""
