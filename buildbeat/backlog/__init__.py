"""Cards, their Markdown and their status."""
