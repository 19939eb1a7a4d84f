"""What a night is and which trials count, in the standard library alone, for use between trials.

`stats.trials` applies these rules to a whole frame of trials.
"""

from datetime import timedelta

NIGHT = timedelta(hours=20)
"""It is under a day, so that a nightly run that starts a little early is no part of the night before."""
MEASURED_SOURCE = "benchfleet"
"""The `source` of trials that were not imported. Their campaign is one night, however long it took."""
FEWEST_TRIALS = 3
"""With fewer on a side of a comparison, one stray trial can't be told from the rest."""


def is_usable(status: str | None, verdict: str | None) -> bool:
    """Returns whether a trial's figures join means and analyses. An import may not know how it ended."""
    return status in ("succeeded", None) and verdict in ("trusted", None)


def node_set(nodes: str | None) -> str | None:
    """Returns a trial's nodes sorted by name: they are the same machines whichever had the first rank."""
    return nodes and ",".join(sorted(nodes.split(",")))
