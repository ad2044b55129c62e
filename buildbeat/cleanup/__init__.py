"""`gc`: removes the worktrees and refs of finished Runs."""
