"""Any file as bits and as runs of them."""
