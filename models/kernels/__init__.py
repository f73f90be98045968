"""Faster CPU stand-ins for torch modules. Each is tested against the module that it replaces, and
`benchmarks/kernels.py` times the two."""
