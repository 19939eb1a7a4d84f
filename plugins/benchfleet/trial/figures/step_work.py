"""The work in a probed job's mean steady step, added over its ranks: samples, tokens and FLOPs."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean, variance
from typing import Literal, NamedTuple

from benchfleet.trial.figures.steady_rates import SteadyRates
from benchfleet.trial.probe.folder import Rank
from benchfleet.trial.probe.inside.log import Unknowable
from benchfleet.trial.probe.inside.steps import (
    RARE_KIND,
    FlopCount,
    Size,
    Step,
    count_kinds,
    mean_per_step,
    weighted_quantile,
)

_MOST_UNCHECKED_SHARE = _MOST_SAMPLING_ERROR = 0.05
_MOST_FIT_ERROR, _CLOSE_FIT_ERROR = 0.03, 0.001
_FURTHEST_RATIO = 1.25
_CALLS, _ELEMENTS, _PAIRS = range(3)
_FORMULAS = ([_ELEMENTS], [_ELEMENTS, _PAIRS], [_CALLS, _ELEMENTS], [_CALLS, _ELEMENTS, _PAIRS])
_LEAST_FLOPS_SHARE = 0.1
_FULL_BATCH_QUANTILE, _BATCH_TOLERANCE = 0.9, 0.05
_FASTEST_FIRST = ("fp4", "fp8", "bf16", "fp16", "tf32", "fp32", "fp64")


class SteadyRank(NamedTuple):
    """A rank, and its steps that are in the steady state."""

    rank: Rank
    steps: Sequence[Step]


def why_gave_up(ranks: Sequence[SteadyRank], part: str) -> str | None:
    """Returns why this part of the probe gave up on any rank, or None."""
    return next((rank.unknown[part] for rank, _ in ranks if part in rank.unknown), None)


def add_sizes(rates: SteadyRates, ranks: Sequence[SteadyRank]) -> None:
    """Adds the samples, tokens and padding of a step, or the reasons why they are not known."""
    fed = [steady for steady in ranks if steady.rank.share.samples]
    # Accelerate can load on one rank for all.
    all_load = all(rank.loader for rank, _ in fed) and not why_gave_up(fed, "waits")
    sizes = [_size(steady, all_load) for steady in fed]
    why = why_gave_up(fed, "sizes") or _why_not_copies(ranks)

    def total(field: int) -> float:
        is_known = not why and all(size[field] for size in sizes)
        return sum(size[field] * rank.share[field] for size, (rank, _) in zip(sizes, fed)) if is_known else 0

    totals = Size(*map(total, range(3)))
    no_samples = why or why_gave_up(fed, "layout") or "No batch was seen."
    rates.put("samples_per_step", totals.samples or None, f"{no_samples} State samples_per_step.")
    no_tokens = why or "No batch of token ids was seen."
    rates.put("tokens_per_step", totals.tokens or None, f"{no_tokens} State tokens_per_step.")
    padding_pct = 100 * (1 - totals.tokens / totals.positions) if totals.tokens else None
    rates.put("padding_pct", padding_pct, no_tokens)


def batch_size_fit(
    ranks: Sequence[SteadyRank], batch_size: int, gpu_count: int | None, node_count: int | None
) -> Literal["exact", "possible", "wrong"]:
    """Returns how well a batch size for each GPU fits the full steps, which may have several micro-batches.

    It is `possible` as the batch of all GPUs, or if one call has a multiple of it, as with several crops.
    """
    steps = next(steps for rank, steps in ranks if rank.share.samples)
    model, loader, calls = (
        weighted_quantile(zip(values, (step.steps for step in steps)), _FULL_BATCH_QUANTILE)
        for values in zip(*((step.model.samples, step.loader.samples, step.extent.calls) for step in steps))
    )
    copies, gpus_per_rank = sum(rank.share.samples for rank, _ in ranks), (gpu_count or 0) / len(ranks)

    def multiples(*factors: float) -> list[int]:
        ratios = (size * factor / batch_size for size in (model, loader) for factor in factors)
        return [round(n) for n in ratios if n and math.isclose(n, round(n), rel_tol=_BATCH_TOLERANCE)]

    of_one_gpu = multiples(1 / max(gpus_per_rank, 1), copies / (gpu_count or node_count or 1))
    if any(multiple <= max(calls, 1) for multiple in of_one_gpu):
        return "exact"
    return "possible" if of_one_gpu or multiples(copies) else "wrong"


def add_flops(rates: SteadyRates, ranks: Sequence[SteadyRank]) -> None:
    """Adds the FLOPs of a step, or the reason why they are not known, and their main precision."""
    flops: Counter[str] = Counter()
    try:
        if why := why_gave_up(ranks, "flops"):
            raise Unknowable(why)
        for steady in ranks:
            flops.update(_flops(steady))
        why = None if sum(flops.values()) else "No matrix product was seen."
    except Unknowable as error:
        why = str(error)
    total = sum(flops.values())
    main_precisions = (name for name in _FASTEST_FIRST if flops[name] > _LEAST_FLOPS_SHARE * total)
    rates.precision = next(main_precisions, None)
    rates.put("flops_per_step", None if why else _rounded(total), f"{why} State flops_per_step.")


def _flops(steady: SteadyRank) -> dict[str, float]:
    rank, steps = steady
    stages = {step.stage for step in steps}
    other_steps = (step for step in rank.timed if step.stage not in stages)
    of_other_models = count_kinds(other_steps).keys() - count_kinds(steps)
    if counts := [count for count in rank.counts if count.kind not in of_other_models]:
        return _mean_flops(counts, steps)
    if rank.settings.get("compiled") and not rank.is_measured:
        raise Unknowable("A compiled model is counted only after `stop_after_steps` or `stop_within_pct`.")
    raise Unknowable("No step could be counted before the job ended.")


def _mean_flops(counts: Sequence[FlopCount], steps: Sequence[Step]) -> dict[str, float]:
    """Returns the mean step's FLOPs by precision, weighting each kind of step by how often it came."""
    by_kind: dict[int, list[FlopCount]] = defaultdict(list)
    for count in counts:
        by_kind[count.kind].append(count)
    kinds, all_steps = count_kinds(steps), sum(step.steps for step in steps)
    counted = {kind: times for kind, times in kinds.items() if kind in by_kind and kind != RARE_KIND}
    flops: Counter[str] = Counter()
    for kind, times in counted.items():
        flops.update(_scaled(by_kind[kind], times / len(by_kind[kind]) / all_steps))
    _check_agreement([(times / all_steps, by_kind[kind]) for kind, times in counted.items()])
    if (other_steps := all_steps - sum(counted.values())) > 1e-6 * all_steps:
        extent = [
            sum(step.extent[n] * step.steps for step in steps)
            - sum(by_kind[kind][0].extent[n] * times for kind, times in counted.items())
            for n in range(3)
        ]
        share, mean_extent = other_steps / all_steps, [total / other_steps for total in extent]
        if share <= _MOST_UNCHECKED_SHARE:
            usual = by_kind[max(counted, key=counted.__getitem__)][0]
            sizes = (mean_extent[_ELEMENTS], usual.extent.elements)
            flops.update(_scaled([usual], share * (sizes[0] / sizes[1] if min(sizes) > 0 else 1)))
        else:
            flops.update(_scaled(counts, share * _fitted(counts, mean_extent) / sum(map(_total, counts))))
    return dict(flops)


def _total(count: FlopCount) -> float:
    return sum(count.flops_by_precision.values())


def _scaled(counts: Sequence[FlopCount], factor: float) -> Counter[str]:
    flops: Counter[str] = Counter()
    for count in counts:
        flops.update({precision: factor * value for precision, value in count.flops_by_precision.items()})
    return flops


def _check_agreement(shares: Sequence[tuple[float, Sequence[FlopCount]]]) -> None:
    """Raises Unknowable if steps that look alike differ too much, as where a model skips layers."""
    totals = [(share, list(map(_total, counts))) for share, counts in shares]
    error = sum(share**2 * variance(each) / len(each) for share, each in totals if len(each) > 1) ** 0.5
    if error > _MOST_SAMPLING_ERROR * sum(share * fmean(each) for share, each in totals):
        raise Unknowable("Steps with inputs of the same shape differ too much in their FLOPs.")


def _fitted(counts: Sequence[FlopCount], extent: Sequence[float]) -> float:
    """Returns the FLOPs at this extent by the formula that fits best, of those that the counts can test."""
    points = {count.extent: _total(count) for count in counts if _total(count) and count.extent.elements}
    sizes = [counted.elements for counted in points] or [0]
    fits = []
    if min(sizes) / _FURTHEST_RATIO <= extent[_ELEMENTS] <= max(sizes) * _FURTHEST_RATIO:
        for terms in (terms for terms in _FORMULAS if len(terms) < len(points)):
            # Each row is divided by its FLOPs, so that errors are relative and every target is 1.
            columns = [[counted[term] / total for counted, total in points.items()] for term in terms]
            value, residuals = _least_squares(columns, [extent[term] for term in terms])
            error = (_dot(residuals, residuals) / (len(points) - len(terms))) ** 0.5
            fits.append((max(error, _CLOSE_FIT_ERROR), len(terms), value))
    if not fits or min(fits)[0] > _MOST_FIT_ERROR:
        raise Unknowable("The steps differ in shape, and too few of them could be counted.")
    return min(fits)[2]


def _least_squares(columns: Sequence[list[float]], at: Sequence[float]) -> tuple[float, list[float]]:
    """Fits the columns to ones, by Gram-Schmidt. Returns the fit's value at a new row, and the residuals."""
    residuals, value = [1.0] * len(columns[0]), 0.0
    basis: list[tuple[list[float], float]] = []
    for column, new in zip(columns, at):
        length = _dot(column, column)
        for earlier, earlier_new in basis:
            overlap = _dot(column, earlier) / _dot(earlier, earlier)
            column, new = [a - overlap * b for a, b in zip(column, earlier)], new - overlap * earlier_new
        if _dot(column, column) > 1e-12 * length:  # Otherwise it follows from the earlier ones.
            basis.append((column, new))
            weight = _dot(residuals, column) / _dot(column, column)
            residuals, value = [a - weight * b for a, b in zip(residuals, column)], value + weight * new
    return value, residuals


def _dot(first: Sequence[float], second: Sequence[float]) -> float:
    return sum(a * b for a, b in zip(first, second))


def _why_not_copies(ranks: Sequence[SteadyRank]) -> str | None:
    sums = [rank.weights_sum for rank, _ in ranks if rank.weights_sum is not None]
    if all(math.isclose(total, sums[0], rel_tol=1e-3) for total in sums):
        return None
    return "The ranks hold different weights, so they may be parts of one model that see the same batch."


def _size(steady: SteadyRank, has_loader: bool) -> Size:
    """Returns a rank's mean batch, by the model's input or by its loader.

    The model's input is exact, where a loader reads ahead. But a model can be given a batch twice.
    """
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
    """Returns the value without the error that weighting leaves in its last bits."""
    return float(f"{value:.13g}")
