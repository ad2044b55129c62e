"""Commands that summarize many Runs."""
