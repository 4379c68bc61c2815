"""Documents from files, hub datasets and the builtin corpus."""
