"""YAML to typed structs, with errors that name file, line and key."""
