"""`data`: what a config's corpus holds, and what a step sees of it."""
