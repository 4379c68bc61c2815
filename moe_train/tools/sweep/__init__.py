"""`sweep`: trains a grid or a search of configs, and ranks them."""
