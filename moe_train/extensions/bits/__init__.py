"""Models of any file, as bits and as runs of them."""
