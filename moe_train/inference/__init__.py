"""A run or a transformers model, opened to be evaluated or to generate."""
