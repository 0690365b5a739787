"""The one error that smol raises on purpose."""


class SmolError(Exception):
    """A failure that the user can act on. The message is one paragraph: the cause, then the remedy."""
