"""Multi-token prediction (MTP), on transformers' own modules."""
