"""Commands that set up and maintain a project."""
