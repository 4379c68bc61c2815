"""`prune`: a smaller model, without the experts that matter least to some text."""
