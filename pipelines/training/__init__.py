"""From checked rows to trained weights: one run, a sweep or a comparison."""
