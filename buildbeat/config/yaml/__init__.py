"""Converts YAML files to typed structs, with located errors."""
