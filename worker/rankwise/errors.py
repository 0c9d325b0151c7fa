"""The one error that the worker raises on purpose."""


class SetupError(RuntimeError):
    """The job is set up in a way that cannot work, so trying again will not help."""
