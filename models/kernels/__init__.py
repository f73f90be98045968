"""Faster CPU stand-ins for torch modules, each tested against the module it replaces."""
