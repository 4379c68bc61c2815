"""`plan`: what a config will cost, worked out without allocating its model."""
