"""The objectives for event tables."""
