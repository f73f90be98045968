"""Finding photos by tag or by example."""
