"""The batched sampler, and rewards for what it writes."""
