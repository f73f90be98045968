"""Sweeps: searching for better settings on Ray Tune."""
