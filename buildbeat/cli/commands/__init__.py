"""One function for each command: parse, call a service, render."""
