"""The FLOPs of the mean steady step, from the few steps that were counted."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean, variance

from benchfleet.trial.probe.inside.log import Unknowable
from benchfleet.trial.probe.inside.steps import RARE_KIND, FlopCount, Step, count_kinds

_MOST_UNCHECKED_SHARE = _MOST_SAMPLING_ERROR = 0.05
_MOST_FIT_ERROR, _CLOSE_FIT_ERROR = 0.03, 0.001
_FURTHEST_RATIO = 1.25
_CALLS, _ELEMENTS, _PAIRS = range(3)
_FORMULAS = ([_ELEMENTS], [_ELEMENTS, _PAIRS], [_CALLS, _ELEMENTS], [_CALLS, _ELEMENTS, _PAIRS])


def mean_flops(counts: Sequence[FlopCount], steps: Sequence[Step]) -> dict[str, float]:
    """Returns them by precision, with each kind of step weighted by how often it came. Raises Unknowable."""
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
    """Steps can look alike and differ within, as where a model skips layers. Then the counts are a sample."""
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
