"""Where a run's figures go: the console, metrics.jsonl and MLflow."""
