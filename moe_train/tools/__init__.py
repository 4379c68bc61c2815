"""The work of the commands other than `train`, `eval` and `generate`."""
