"""From users' files to batches: readers, tokenizers, the token store, packing and the sampler."""
