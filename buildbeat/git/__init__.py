"""Git plumbing: commands, worktrees, status and merge detection."""
