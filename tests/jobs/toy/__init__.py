"""A third model, for `test_third_model.py` to copy into `pipelines/recipes/`."""
