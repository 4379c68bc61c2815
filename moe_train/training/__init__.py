"""The one training step, and the loop and callbacks around it."""
