"""The one memory model: what a rank will hold, and the settings with which that fits."""
