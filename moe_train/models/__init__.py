"""A transformers backbone with routed layers in its feed-forward slots."""
