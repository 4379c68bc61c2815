"""The one way in which a back end says that it cannot run."""


class Unavailable(RuntimeError):
    """The message gives the reason."""
