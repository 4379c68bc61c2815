"""The formats in which quantised models are published. Each module finds its format's weights."""
