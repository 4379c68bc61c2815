"""A trained run, opened to be evaluated or to generate."""
