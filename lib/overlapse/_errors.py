"""The errors that reach users as one message."""


class OverlapseError(Exception):
    """A mistake in the input or the set-up. The message names the cause and the remedy."""


class LaunchError(OverlapseError):
    """Ranks were started, and one of them failed or hung."""
