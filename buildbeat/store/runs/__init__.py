"""Run-records and the index of all Runs."""
