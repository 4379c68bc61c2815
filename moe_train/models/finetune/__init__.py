"""Starting from trained weights: LoRA, freezing and upcycling."""
