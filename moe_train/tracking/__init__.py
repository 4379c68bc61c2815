"""Where a run's metrics go: the console, metrics.jsonl, MLflow, TensorBoard and W&B."""
