"""A trial's speed-ups: what the probe said of each, corrected by what its steps then showed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from benchfleet.schema.measurement import Measurement
from benchfleet.schema.speedups import SPEEDUPS, Speedup
from benchfleet.trial.figures.peaks import known_precision
from benchfleet.trial.figures.steady_rates import SteadyRates
from benchfleet.trial.probe.folder import Rank

_NEGLIGIBLE_SHARE = 0.02
_UNSEEN = "No step of a PyTorch script was seen."
_FAILED = "The job ended before its first step, perhaps because of it."


def speedups_of(ranks: Sequence[Rank], asked: Sequence[str], has_failed: bool = False) -> list[Speedup]:
    """Returns the first rank's speed-ups. Without steps of PyTorch, it has only those that were asked for.

    A script can use autocast or compile within its model, which the probe can't see from outside it.
    """
    if not ranks or not ranks[0].speedups:
        reason = _FAILED if has_failed and not ranks else _UNSEEN
        return [Speedup(name=n, state="not_applicable", reason=reason) for n in SPEEDUPS if n in asked]
    flops: Counter[str] = Counter()
    for count in ranks[0].counts:
        flops.update(count.flops_by_precision)
    least = _NEGLIGIBLE_SHARE * sum(flops.values())
    needless = {}
    if flops["fp32"] < least:
        needless["tf32"] = "Nearly all its products are on the tensor cores."
    if flops["fp32"] + flops["tf32"] < least:
        needless["bf16"] = "Nearly all its products have 16 bits or fewer."
    if ranks[0].settings.get("compiled"):
        needless["compile"] = "The script compiles."
    return [
        Speedup(name=speedup.name, state="already_on", reason=needless[speedup.name])
        if speedup.state == "available" and speedup.name in needless
        else speedup
        for speedup in ranks[0].speedups
    ]


def correct_precision(trial: Measurement, rates: SteadyRates, counted: str | None) -> None:
    """Replaces the precision that the job prints and is labelled with, if a speed-up has changed it.

    `counted` is the precision of the probe's counts of FLOPs, if it has any.
    """
    applied = {speedup.name for speedup in trial.speedups if speedup.state == "applied"}
    was_fp32 = "fp32" in map(known_precision, (rates.precision, trial.precision))
    if "bf16" in applied or ("tf32" in applied and was_fp32):
        rates.precision = counted or ("bf16" if "bf16" in applied else "tf32")
        trial.precision = trial.precision and rates.precision
