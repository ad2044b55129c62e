"""`loop go`: selects cards and executes their Runs."""
