"""Frozen weights that live outside the device's own memory: in their files, or beside a GPU."""
