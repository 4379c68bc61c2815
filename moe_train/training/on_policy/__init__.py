"""Training on what the model itself writes: its prompts, its samples and their validation."""
