"""An objective turns a batch into the model's inputs, and its outputs into a loss sum."""
