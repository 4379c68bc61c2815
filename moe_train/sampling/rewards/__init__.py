"""Functions that score completions, called as TRL calls its reward functions."""
