"""DMAN: one embedding for a photo, learned from its pixels, tags and links."""
