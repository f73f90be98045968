"""Frozen pretrained encoders, whose outputs are computed once and stored."""
