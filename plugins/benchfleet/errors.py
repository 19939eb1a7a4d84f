"""The errors that users see without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class BenchfleetError(Exception):
    """Something failed, and the message says what to do."""


class BadInput(BenchfleetError, ValueError):
    """A file, flag or form value that the user has to correct."""


class NotFound(BadInput):
    """There is no such trial or campaign, or the reader may not know of it."""


class TrialNotRun(BenchfleetError):
    """A trial was passed over through no fault of its job, as when someone else has the GPUs."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns the end of an error about an unknown name: the closest known name, or a list of them."""
    names = sorted(known)
    if close := get_close_matches(name, names, n=1):
        return f"did you mean {close[0]!r}?"
    return f"use one of: {', '.join(names[:40])}" if names else "none is defined"


@contextmanager
def located(where: object) -> Iterator[None]:
    """Adds the file or key to any BadInput raised inside."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{where}: {error}") from None
