"""The work in a probed job's mean steady step, added over its ranks: samples, tokens and FLOPs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from benchfleet.trial.figures.pace import SteadyRates
from benchfleet.trial.figures.step_flops import mean_flops
from benchfleet.trial.probe.inside.log import Unknowable
from benchfleet.trial.probe.inside.steps import Size, Step, count_kinds, mean_per_step
from benchfleet.trial.probe.ranks import Rank

_LEAST_FLOPS_SHARE = 0.1
_FASTEST_FIRST = ("fp4", "fp8", "bf16", "fp16", "tf32", "fp32", "fp64")


class SteadyRank(NamedTuple):
    rank: Rank
    steps: Sequence[Step]


def gave_up(ranks: Sequence[SteadyRank], part: str) -> str | None:
    """Returns why this part of the probe gave up on any rank, or None."""
    return next((rank.unknown[part] for rank, _ in ranks if part in rank.unknown), None)


def add_sizes(pace: SteadyRates, ranks: Sequence[SteadyRank]) -> None:
    fed = [steady for steady in ranks if steady.rank.share.samples]
    # Accelerate can load on one rank for all.
    all_load = all(rank.loader for rank, _ in fed) and not gave_up(fed, "waits")
    sizes = [_size(steady, all_load) for steady in fed]
    why = gave_up(fed, "sizes") or _why_not_copies(ranks)
    totals = Size(
        *(
            sum(size[n] * rank.share[n] for size, (rank, _) in zip(sizes, fed))
            if not why and all(size[n] for size in sizes)
            else 0
            for n in range(3)
        )
    )
    no_samples = why or gave_up(fed, "layout") or "No batch was seen."
    pace.put("samples_per_step", totals.samples or None, f"{no_samples} State samples_per_step.")
    no_tokens = why or "No batch of token ids was seen."
    pace.put("tokens_per_step", totals.tokens or None, f"{no_tokens} State tokens_per_step.")
    pace.put(
        "padding_pct", 100 * (1 - totals.tokens / totals.positions) if totals.tokens else None, no_tokens
    )


def add_flops(pace: SteadyRates, ranks: Sequence[SteadyRank]) -> None:
    flops: Counter[str] = Counter()
    try:
        if why := gave_up(ranks, "flops"):
            raise Unknowable(why)
        for steady in ranks:
            flops.update(_flops(steady))
        why = None if sum(flops.values()) else "No matrix product was seen."
    except Unknowable as error:
        why = str(error)
    total = sum(flops.values())
    pace.precision = next((name for name in _FASTEST_FIRST if flops[name] > _LEAST_FLOPS_SHARE * total), None)
    pace.put("flops_per_step", None if why else _rounded(total), f"{why} State flops_per_step.")


def _flops(steady: SteadyRank) -> dict[str, float]:
    rank, steps = steady
    stages = {step.stage for step in steps}
    of_other_models = count_kinds(
        step for step in rank.timed if step.stage not in stages
    ).keys() - count_kinds(steps)
    if counts := [count for count in rank.counts if count.kind not in of_other_models]:
        return mean_flops(counts, steps)
    if rank.settings.get("compiled") and not rank.is_measured:
        raise Unknowable("A compiled model is counted only after `stop_after_steps` or `stop_within_pct`.")
    raise Unknowable("No step could be counted before the job ended.")


def _why_not_copies(ranks: Sequence[SteadyRank]) -> str | None:
    sums = [rank.weights_sum for rank, _ in ranks if rank.weights_sum is not None]
    if all(math.isclose(total, sums[0], rel_tol=1e-3) for total in sums):
        return None
    return "The ranks hold different weights, so they may be parts of one model that see the same batch."


def _size(steady: SteadyRank, has_loader: bool) -> Size:
    """The model's input is exact, where a loader reads ahead. But a model can be given a batch twice."""
    rank, steps = steady
    is_model_seen = mean_per_step(steps, lambda step: bool(step.model.samples)) >= 0.9
    model = _mean_size(steps, "model") if is_model_seen else Size()
    if "layout" in rank.unknown:
        model = model._replace(samples=0)
    # A loader that only few steps read from gives prompts for rollouts, or whole blocks to be divided.
    has_loader &= not model.samples or mean_per_step(steps, lambda step: bool(step.loader.samples)) >= 0.5
    loaded = _mean_size(steps, "loader") if has_loader else Size()
    collates = rank.loader and rank.loader.collates
    is_other_count = collates and loaded.samples and not 0.75 < model.samples / loaded.samples < 1.33
    samples = loaded.samples if is_other_count or not model.samples else model.samples
    only_loader_has_mask = model.tokens == model.positions and loaded.tokens < loaded.positions
    return (loaded if only_loader_has_mask or not model.tokens else model)._replace(samples=samples)


def _mean_size(steps: Sequence[Step], field: str) -> Size:
    return Size(*(_rounded(mean_per_step(steps, lambda step: getattr(step, field)[n])) for n in range(3)))  # noqa: B023


def _rounded(value: float) -> float:
    """Weighting leaves an error in the last bits, which would make a whole number look like none."""
    return float(f"{value:.13g}")
