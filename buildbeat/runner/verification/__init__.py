"""The verification checkout: runs a check on exactly one commit, apart from every worktree that a worker writes."""
