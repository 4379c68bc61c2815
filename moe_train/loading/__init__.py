"""Opens any model as a `ModelSource`, and makes a torch model of it."""
