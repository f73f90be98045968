"""One file per command. Each function is both the command and the Python call."""
