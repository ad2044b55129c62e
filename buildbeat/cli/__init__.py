"""The command line: each command parses its arguments, calls one service and renders the result."""
