"""The package's exception."""


class SubclassError(RuntimeError):
    """A wrapper subclass is declared or used in a way that cannot work."""
