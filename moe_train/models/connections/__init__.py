"""Models that learn which layers or attention heads feed which."""
