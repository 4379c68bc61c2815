"""Studies trained models."""
