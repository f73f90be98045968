"""DMAN, from a table of social photos to its pages."""
