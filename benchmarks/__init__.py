"""Speed, scale and accuracy, measured beside the plain way. Run with `make bench`."""
