"""Failures that end a run with a message instead of a traceback."""


class BadInputError(Exception):
    """The flags, the data or the hardware don't allow what was asked for."""


class DivergedError(Exception):
    """The loss is no longer a number, so speed and power no longer describe real training."""
