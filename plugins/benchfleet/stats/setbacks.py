"""The trials that a comparison's means leave out. The survivors of a side that often fails prove little."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from benchfleet.schema.metrics import SHARES
from benchfleet.stats.comparison import ALPHA, Comparison
from benchfleet.stats.effect import holm
from benchfleet.stats.pairs import Pair
from benchfleet.stats.rises import fisher_p_value

MOST_EXTRA_LEFT_OUT_PCT = 20


def setback_rows(columns: dict[str, Any], pair: Pair, like: Comparison) -> Iterator[Comparison]:
    """Their means are percentages of trials, and they have no ratio, since the baseline's is often 0."""
    for name in ("failed_pct", "missed_target_pct") if not pair.mismatches else ():
        ours, theirs = (
            side[~np.isnan(side)] for side in (columns[name][pair.rows], columns[name][pair.baseline_rows])
        )
        if ours.any() and len(theirs):
            bad, baseline_bad = int(np.count_nonzero(ours)), int(np.count_nonzero(theirs))
            yield replace(
                like,
                metric=name,
                definition=SHARES[name],
                unit=None,
                reason=f"{bad} of {len(ours)} trials against {baseline_bad} of {len(theirs)}",
                trials=len(ours),
                baseline_trials=len(theirs),
                mean=float(ours.mean()),
                baseline_mean=float(theirs.mean()),
                p_value=fisher_p_value(bad, len(ours), baseline_bad, len(theirs)),
                doubt=None,
            )


def with_setback_outcomes(rows: list[Comparison]) -> list[Comparison]:
    """They are a family of tests of their own, so that a crash doesn't weaken the tests of the means."""
    places = [place for place, row in enumerate(rows) if row.metric in SHARES]
    judged = list(rows)
    for place, p in zip(places, holm([rows[place].p_value or 0 for place in places]), strict=True):
        # Three failures in three against none is exactly at the limit.
        is_worse = round(p, 9) <= ALPHA
        judged[place] = replace(
            rows[place], p_adjusted=p, outcome="worse" if is_worse else "no clear difference"
        )
    return judged


def doubt_about(columns: dict[str, Any], pair: Pair, used: int, baseline_used: int) -> str | None:
    if pair.is_baseline_a_guess:
        return "nothing says which side is the baseline: give --baseline"
    finished, baseline_finished = (
        int((columns["failed_pct"][rows] == 0).sum()) for rows in (pair.rows, pair.baseline_rows)
    )
    if (
        used
        and baseline_used
        and 100 * (baseline_used / baseline_finished - used / finished) > MOST_EXTRA_LEFT_OUT_PCT
    ):
        return f"{finished - used} of its {finished} finished trials were untrusted, unstable or unmeasured"
    return None
