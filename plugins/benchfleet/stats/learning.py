"""The one comparison of two runs' learning.

Two runs differ where they are further apart than the baseline's own repeats are, by a wide margin, and by
more than rounding explains. A repeat whose weights were nudged shows how far rounding carries this script.
A tensor is called sharp if it has so little noise that a difference could show in it.
"""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import product
from statistics import median, median_low
from typing import NamedTuple

from benchfleet.schema.learning import (
    EARLY_STEPS,
    LearningRecord,
    LearningVerdict,
    ModelRecord,
    Sketch,
    TensorRecord,
)

# Changing from fp32 to bf16 moves a tensor about as far as the nudge does. A loss is a single number, so one
# repeat tells less about its noise.
_TIMES_A_TENSORS_NOISE, _TIMES_A_LOSSES_NOISE = 4, 6
# Rounding's share of a loss in the first two steps. It grows with the steps, up to what another seed can do.
_LOSS_ROUNDING, _OTHER_SEED = 0.0025, 0.25
# A loss shows nothing where even this share of it would count as noise.
_WIDEST_USEFUL_BOUND = 0.05
# These are distances between tensors. Unrelated ones are √2 apart, so a wider bound would never be passed.
_OTHER_VALUES, _WIDEST_TENSOR_BOUND = 0.05, 1.0
# The distance that always counts as rounding, by the field of `TensorRecord` that is compared.
_TENSOR_ROUNDING = {"gradients": 0.01, "gradient_sizes": 0.4, "moves": 0.01}
# Among many tensors one or two pass their bounds by chance, so more than this share of them must.
_QUORUM = 1 / 8
# In a deep network with batch norm, rounding hides all but the last layer's first gradient. So a first
# gradient with less noise than this counts by itself.
_QUIET_GRADIENT = 0.025
_LEAST_LOSS_SCALE = 64  # A smaller factor between two runs' gradients is no scale of fp16's.
_STANDARD_ERRORS = 6  # How far chance can move the RMS of a tensor's random values.
_SETTING_ROUNDING = 1e-4
_MOST_NAMED = 3
_BF16_VALUES = 256  # Between zero and any power of two, at the spacing just below it.


@dataclass(frozen=True)
class LearningComparison:
    """Whether one run learns as another does, and the evidence in words."""

    verdict: LearningVerdict
    reason: str
    needs_repeat: bool = False
    """Whether it is unjudged only because the baseline has no repeat that would show its noise."""


class _Difference(NamedTuple):
    step: int
    """The step that first shows it, or 0 where the job doesn't number them."""
    words: str


class _LossGap(NamedTuple):
    """One early loss on both sides. The gap and its bound are shares of the baseline's largest loss."""

    step: int
    baseline: float
    other: float
    gap: float
    bound: float


def compare_learning(
    baseline: Sequence[LearningRecord], other: Sequence[LearningRecord]
) -> LearningComparison:
    """Returns how the other runs' learning compares with the baseline's. All had the same conditions.

    The baseline's first run is the reference, and its others show the noise.
    """
    if not (baseline and other):
        return LearningComparison("unjudged", f"{'it' if baseline else 'the baseline'} gave no loss")
    first, second = baseline[0], other[0]
    if len({record.source for record in (*baseline, *other)}) > 1:
        return LearningComparison("unjudged", "the probe saw one run's losses, and another reported its own")
    if all(record == first for record in (*baseline, *other)) and None not in first.losses:
        return LearningComparison(
            "identical", f"its first {_losses(len(first.losses))} the same to the last digit"
        )
    if any(_is_redrawn(first.model, again.model) for again in baseline[1:]):
        reason = "the baseline starts from other weights in each run, as if from its own last checkpoint"
        return LearningComparison("unjudged", reason)
    if not (gaps := _loss_gaps(baseline, other)):
        return LearningComparison("unjudged", "the runs have no early step with a finite loss in common")
    certain: list[_Difference] = []  # No noise could explain these.
    tensors: list[_Difference] = []
    sharp_share = 0.0
    if (model := first.model) and (other_model := second.model):
        models = [record.model for record in baseline if record.model]
        finders = (_other_start, _other_settings, _left_untrained)
        certain = [difference for find in finders for difference in find(model, other_model)]
        tensors, sharp_share = _tensor_differences(
            models, other_model, _first_skipped_step([*baseline, *other])
        )
        # The model may undo a change of its input, as when it now normalises. Sharp gradients show if it did.
        if _has_other_batch(models, other_model) and (tensors or sharp_share < 0.5):
            tensors.insert(0, _Difference(1, "it is given another first batch"))
    largest = max(gap.gap for gap in gaps)
    differences = [*tensors, *_loss_difference(gaps)]
    if differences and (why := _why_unpaired(first.model, second.model)):
        differences = [*_loss_difference(gaps, _OTHER_SEED)]
        if not (differences or certain):
            return LearningComparison("unjudged", f"{why}, and no loss is {_OTHER_SEED:.0%} off")
    if len(baseline) > 1 and (certain or differences):
        return LearningComparison("differs", _in_words([*certain, *differences]))
    if math.isinf(largest):
        return LearningComparison(
            "differs", _in_words([*certain, *_loss_difference(gaps, sys.float_info.max)])
        )
    if certain:
        return LearningComparison(
            "differs", f"{_in_words(certain)}; its losses are up to {_percent(largest)} off"
        )
    if differences:
        return LearningComparison("unjudged", "one run of the baseline doesn't show its noise", True)
    if not sharp_share and (bound := min(gap.bound for gap in gaps)) > _WIDEST_USEFUL_BOUND:
        advice = "; seed it, and report the loss of each step" * (first.source == "report")
        return LearningComparison("unjudged", f"its losses could be {bound:.0%} off by chance{advice}")
    return LearningComparison(
        "within noise", f"its first {_losses(len(gaps))} within {_percent(max(largest, 1e-5))}"
    )


def why_blown_up(baseline: Sequence[Mapping[int, float]], curve: Mapping[int, float]) -> str | None:
    """Returns the evidence that a run's loss rose far above all of the baseline's, or None if it didn't.

    The curves are `loss_curve`s. They need no common seed, so only a rise to twice the highest loss counts.
    """
    if not (shared := [step for step in curve if any(step in one for one in baseline)]):
        return None
    # A loss that is larger from the start has another scale, which is for `compare_learning` to report.
    usual = [curve[min(curve)], *(loss for one in baseline for loss in one.values())]
    highest = max(usual)
    limit = highest + max(abs(highest), highest - min(usual))  # A loss can be negative, or near zero.
    if (step := next((step for step in shared if curve[step] > limit), None)) is None:
        return None
    ours = max(one[step] for one in baseline if step in one)
    return f"from step {step} its loss is about {curve[step]:.3g}, where the baseline's is {ours:.3g}"


def _loss_gaps(baseline: Sequence[LearningRecord], other: Sequence[LearningRecord]) -> list[_LossGap]:
    """Returns the gap and its bound at each step that all runs have, while the baseline's loss is finite."""
    ours, theirs = ([_curve(record) for record in side] for side in (baseline, other))
    numbers: list[int] = []
    skipped_step = _first_skipped_step([*baseline, *other])
    for number in (number for number in ours[0] if all(number in curve for curve in (*ours, *theirs))):
        if number > skipped_step or any(math.isinf(curve[number]) for curve in ours):
            break
        numbers.append(number)
    size = max((abs(ours[0][number]) for number in numbers), default=0)
    if not size:
        return []
    noises = [max(abs(curve[number] - ours[0][number]) for curve in ours) for number in numbers]
    resolution = max(_resolution(curve.values()) for curve in (*ours, *theirs))
    gaps = []
    for index, (number, age) in enumerate(zip(numbers, _ages(baseline[0], numbers), strict=True)):
        # One repeat can come close by chance, so the steps before and just after count too.
        noise = max(noises[: index + 3])
        rounding = min(_LOSS_ROUNDING * max(age / 2, 1), _OTHER_SEED)
        bound = (_TIMES_A_LOSSES_NOISE * noise + resolution) / size + rounding
        reference, loss = ours[0][number], median_low(curve[number] for curve in theirs)
        step = number if baseline[0].steps else 0
        gaps.append(_LossGap(step, reference, loss, abs(loss - reference) / size, bound))
    return gaps


def _curve(record: LearningRecord) -> dict[int, float]:
    """Returns a run's losses by their step, or else by their place. One that isn't finite is infinite."""
    losses = (math.inf if loss is None else loss for loss in record.losses)
    return dict(zip(record.steps or range(len(record.losses)), losses, strict=True))


def _ages(record: LearningRecord, numbers: Sequence[int]) -> list[int]:
    """Returns how many steps the run had taken at each of these losses, or a cautious guess."""
    if record.steps is None:
        return [(10 if len(record.losses) >= EARLY_STEPS else 100) * (place + 1) for place in numbers]
    # A run that goes on from a checkpoint starts at a high number.
    first, *later = record.steps
    return [number - first + min([first, *(step - first for step in later)]) for number in numbers]


def _resolution(losses: Iterable[float]) -> float:
    """Returns the size of the losses' last digit, as they were printed, or their last bit in bf16."""
    finite = [loss for loss in losses if loss and math.isfinite(loss)]
    if len(set(finite)) < 2:  # One round number says nothing of the digits that it could have had.
        return 0
    digit = min(10.0 ** int(Decimal(repr(loss)).normalize().as_tuple().exponent) for loss in finite)
    parts = list(map(math.frexp, finite))
    if all((fraction * _BF16_VALUES).is_integer() for fraction, _ in parts):
        return 2.0 ** max(exponent for _, exponent in parts) / _BF16_VALUES
    return min(digit, max(map(abs, finite)) / 100)


def _first_skipped_step(records: Iterable[LearningRecord]) -> float:
    """Returns the first step whose update any run skipped. From there, runs are a step apart."""
    return min((r.model.overflowed_at or math.inf for r in records if r.model), default=math.inf)


def _loss_difference(gaps: Sequence[_LossGap], least_bound: float = 0) -> Iterator[_Difference]:
    if beyond := [gap for gap in gaps if gap.gap > max(gap.bound, least_bound)]:
        worst = max(beyond, key=lambda gap: gap.gap)
        loss = "not finite" if math.isinf(worst.other) else f"{worst.other:.5g}"
        where = f" at step {worst.step}" if worst.step else ""
        by = f"{_percent(worst.gap)} off, and {_percent(worst.bound)} is noise"
        words = f"the loss{where} is {loss} for {worst.baseline:.5g}"
        yield _Difference(beyond[0].step, words if math.isinf(worst.other) else f"{words} ({by})")


def _matched(first: ModelRecord, second: ModelRecord) -> list[tuple[TensorRecord, TensorRecord]]:
    """Returns the tensors that both runs have: by their order if all sizes agree, and else by their names."""
    names = {tensor.name: tensor for tensor in second.tensors}
    is_renamed = not all(tensor.name in names for tensor in first.tensors)
    if is_renamed and [t.size for t in first.tensors] == [t.size for t in second.tensors]:
        return list(zip(first.tensors, second.tensors, strict=True))
    return [(t, names[t.name]) for t in first.tensors if t.name in names and names[t.name].size == t.size]


def _other_start(first: ModelRecord, second: ModelRecord) -> Iterator[_Difference]:
    """Yields a difference if some weights start at another scale than other random values would have."""
    for ours, theirs in _matched(first, second):
        by_chance = _STANDARD_ERRORS / math.sqrt(ours.size) + _TENSOR_ROUNDING["moves"]
        if abs(theirs.rms - ours.rms) > by_chance * max(theirs.rms, ours.rms):
            yield _Difference(1, f"{ours.name} starts with an RMS of {theirs.rms:.3g} for {ours.rms:.3g}")
            return


def _other_settings(first: ModelRecord, second: ModelRecord) -> Iterator[_Difference]:
    """Yields the first setting of an optimiser that differs for the same weights."""
    for step in sorted(first.groups.keys() & second.groups.keys()):
        groups, other_groups = dict(enumerate(first.groups[step])), dict(enumerate(second.groups[step]))
        for ours, theirs in _matched(first, second):
            was, now = groups.get(ours.group, {}), other_groups.get(theirs.group, {})  # type: ignore[arg-type]
            for name in (name for name in was if name in now):
                if not math.isclose(was[name], now[name], rel_tol=_SETTING_ROUNDING):
                    yield _Difference(step, f"{ours.name} has {name} {now[name]:.4g} for {was[name]:.4g}")
                    return


def _left_untrained(first: ModelRecord, second: ModelRecord) -> Iterator[_Difference]:
    """Yields a difference if weights that one run trains get no gradient or no optimiser in the other."""
    has_gradients = any(tensor.gradients for tensor in second.tensors)
    has_groups = any(tensor.group is not None for tensor in second.tensors)
    names = [
        ours.name
        for ours, theirs in _matched(first, second)
        if any(map(any, ours.moves.values()))
        and theirs.moves
        and not any(map(any, theirs.moves.values()))
        and ((has_gradients and not theirs.gradients) or (has_groups and theirs.group is None))
    ]
    if names:
        yield _Difference(1, f"it doesn't train {_named(names)}")


def _why_unpaired(first: ModelRecord | None, second: ModelRecord | None) -> str | None:
    """Returns why two runs had other random numbers in spite of their seeds, if they had."""
    if not (first and second):
        return None
    if None not in (workers := (first.stream_workers, second.stream_workers)) and len(set(workers)) > 1:
        # Unless the dataset shares its samples out, each worker gives all of them.
        is_copied = second.repeats_batch and not first.repeats_batch
        return None if is_copied else "its iterable dataset has other workers, and so another order"
    is_other = _is_redrawn(first, second) or first.tensor_count != second.tensor_count
    return (
        "it starts from other random weights" if is_other and first.parameters == second.parameters else None
    )


def _is_redrawn(first: ModelRecord | None, second: ModelRecord | None) -> bool:
    pairs = _matched(first, second) if first and second else []
    return any(_distance(ours.start, theirs.start) > _OTHER_VALUES for ours, theirs in pairs)


def _tensor_differences(
    baseline: Sequence[ModelRecord], other: ModelRecord, skipped_step: float
) -> tuple[list[_Difference], float]:
    """Returns the first difference in gradients or moves, if any, and the share that could have shown one."""
    steps = sorted({step for tensor in baseline[0].tensors for step in tensor.moves if step < skipped_step})
    sharp_share = 0.0
    for step, kind in product(steps, _TENSOR_ROUNDING):
        distances, *repeats = (_distances(baseline[0], run, kind, step) for run in (other, *baseline[1:]))
        noises = {name: max((again.get(name, 0) for again in repeats), default=0) for name in distances}
        bounds = {
            name: _TIMES_A_TENSORS_NOISE * noise + _TENSOR_ROUNDING[kind] for name, noise in noises.items()
        }
        sharp = [name for name in distances if bounds[name] < _WIDEST_TENSOR_BOUND]
        if kind != "gradient_sizes":  # They show only gross faults.
            sharp_share = max(sharp_share, len(sharp) / max(len(distances), 1))
        beyond = [name for name in sharp if distances[name] > bounds[name]]
        is_one_enough = (step, kind) == (1, "gradients") and any(
            noises[name] < _QUIET_GRADIENT and distances[name] > bounds[name] + _OTHER_VALUES
            for name in beyond
        )
        if is_one_enough or len(beyond) > max(_QUORUM * len(sharp), 1):
            beyond.sort(key=lambda name: -distances[name] / bounds[name])
            off, noise = (_percent(median(of[name] for name in beyond)) for of in (distances, noises))
            words = f"the {kind.replace('_', ' ')} of {len(beyond)} of {len(distances)} tensors are {off} off"
            return [_Difference(step, f"{words} ({noise} is noise), most in {_named(beyond)}")], sharp_share
    return [], sharp_share


def _distances(first: ModelRecord, second: ModelRecord, kind: str, step: int) -> dict[str, float]:
    """Returns, by name, how far apart two runs' tensors are at a step. `kind` is a field of their records."""
    # Some true gradients of biases are zero, as a key's is. Adam then moves them by their rounding errors.
    skips_biases = kind == "moves" and any("eps" in group for group in first.groups.get(step, ()))
    sketches = {}
    for ours, theirs in _matched(first, second):
        sketch, other_sketch = getattr(ours, kind).get(step, ()), getattr(theirs, kind).get(step)
        if any(sketch) and other_sketch and not (skips_biases and "bias" in ours.name):
            sketches[ours.name] = sketch, other_sketch
    ratios = [math.hypot(*a) / math.hypot(*b) for a, b in sketches.values() if any(b)]
    # A fused optimiser gets gradients that still have fp16's scale, which is a large power of two.
    scale = 2.0 ** round(math.log2(median(ratios))) if ratios and kind != "moves" else 1
    scale = 1 if 1 / _LEAST_LOSS_SCALE < scale < _LEAST_LOSS_SCALE else scale
    return {name: _distance(a, [scale * value for value in b]) for name, (a, b) in sketches.items()}


def _has_other_batch(baseline: Sequence[ModelRecord], other: ModelRecord) -> bool:
    """Returns whether the model's first input has the same shape and other values."""
    first, *repeats = (run.first_batch for run in baseline)
    if not (first and other.first_batch) or baseline[0].first_shape != other.first_shape:
        return False
    noise = max((_distance(first, again) for again in repeats if again), default=0)
    return _distance(first, other.first_batch) > _TIMES_A_TENSORS_NOISE * noise + _OTHER_VALUES


def _distance(first: Sketch, second: Sketch) -> float:
    """Returns how far apart two tensors are, as a share of their mean length: from 0 to 2."""
    lengths = math.hypot(*first) + math.hypot(*second)
    return 2 * math.dist(first, second) / lengths if lengths else 0


def _in_words(differences: Sequence[_Difference]) -> str:
    ordered = sorted(differences, key=lambda difference: difference.step)
    start = f"from step {ordered[0].step}, " if ordered[0].step else ""
    return start + "; ".join(difference.words for difference in ordered)


def _named(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _losses(count: int) -> str:
    return "loss is" if count == 1 else f"{count} losses are"


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
