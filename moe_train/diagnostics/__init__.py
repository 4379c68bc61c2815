"""Turns what a step did into figures that say whether training and routing are healthy."""
