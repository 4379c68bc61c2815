"""transformers' own models: their MoE layers, their sizes, and exports to their classes."""
