"""What happens around each step: the base class, its view of the run, and the built-in ones."""
