"""Uses a model on one process: loads it, evaluates it, and generates with it."""
