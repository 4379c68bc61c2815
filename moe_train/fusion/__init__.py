"""`moe_train.fuse`: our ops in a model that someone else trains."""
