"""From checked rows to a registered model: a job, its launch, the loop and comparisons."""
