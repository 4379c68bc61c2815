"""The files of a transformers model, and the tensors in them."""
