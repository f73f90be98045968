"""Encoding photos and sentences once, and keeping the results."""
