"""`moe-train doctor`: whether this machine is ready to train."""
