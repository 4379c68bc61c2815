"""Trained gates between the attention heads of a frozen model."""
