"""A step in its two forms: open while the job takes it, and finished as the log keeps it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

# The only reasons for which a rate leaves time out. A step with several is given the first.
PAUSES = COMPILING, COUNTING, EVALUATION, CHECKPOINT, GENERATING, EPOCH_START = (
    "compiling",
    "counting FLOPs",
    "evaluation",
    "checkpoint",
    "generating",
    "epoch start",
)
RARE_KIND = -1
"""Stands for all the kinds of step that came after the probe had numbered as many as it can."""


class Size(NamedTuple):
    """The amount of data in a step's batches."""

    samples: float = 0
    tokens: float = 0
    positions: float = 0
    """Tokens and padding."""


class Extent(NamedTuple):
    """Sums over a step's calls of its models, from which the FLOPs of a new shape can be worked out."""

    calls: float = 0
    elements: float = 0
    """The elements in the inputs."""
    pairs: float = 0
    """The pairs of elements within each sample, which attention's work grows with."""


class FlopCount(NamedTuple):
    """The FLOPs of one counted step, with its kind and the extent of its inputs."""

    kind: int
    flops_by_precision: dict[str, float]
    extent: Extent


class Step(NamedTuple):
    """One step, timed from the end of the one before. In a long run it is the mean of several alike."""

    number: int
    """Its number, or that of the last step that it stands for."""
    ended_s: float
    time_s: float
    steps: float = 1
    """How many steps it stands for."""
    pause: str | None = None
    stage: str = ""
    """Tells apart the models that one script trains or runs, one after another."""
    kinds: dict[int, float] = {}
    """How many were of each kind. Steps of one kind make the same calls with the same shapes."""
    model: Size = Size()
    """What the model was given."""
    loader: Size = Size()
    """What loaders gave."""
    extent: Extent = Extent()
    wait_s: float = 0
    lag_s: float = 0
    """How long this rank took to reach its forward pass, plus how long to reach its backward pass."""
    loss: float | None = None
    memory_bytes: float | None = None
    """What this process had allocated in the host's memory. It isn't read at every short step."""
    gpu_allocated_bytes: float | None = None
    times_s: Sequence[float] = ()
    """A random sample of the times of the steps that it stands for, for percentiles."""
    is_unbroken: bool = True
    """Whether the steps that it stands for are consecutive."""
    resumed_s: float = 0
    """How long a step took from its first forward pass, if its pause came before that."""


class OpenStep:
    """The step in progress: all that sources have seen since the last one ended.

    A device runs behind its program. So a count of tokens, or a loss, can be a function that is called once
    the device has finished the step.
    """

    # The recorder sets these as the step ends. It may be several steps, which the job took in one call.
    number, steps, stage, kind = 0, 1, "", RARE_KIND

    def __init__(self) -> None:
        self.model: list[tuple[Any, Any, Any]] = []
        self.loader: list[tuple[Any, Any, Any]] = []
        """Both have the samples, tokens and positions of each batch."""
        self.losses: list[tuple[Any, float]] = []
        """The step's loss is the sum of these, each times its factor."""
        self.waits: list[tuple[Any, Any]] = []
        """The moments at which each wait for data began and ended."""
        self.reached: dict[str, Any] = {}
        """The moments at which a rank reached its forward and its backward pass."""
        self.pauses: set[str] = set()
        self.resumed: Any = None
        """The moment of its first forward pass, if a pause came before that."""
        self.flops: dict[str, float] | None = None
        """Its FLOPs by precision, or None if they are not counted."""
        self.signature = 0
        """A hash of its calls and their shapes."""
        self.calls = self.elements = self.pairs = 0

    def add_call(self, callee: Any, shape: Sequence[int] = (), samples: int = 0) -> None:
        """Notes a call of a model, or any other work that makes this step differ from another."""
        self.signature = hash((self.signature, callee, shape))
        if samples:
            elements = 1
            for length in shape:
                elements *= length
            self.calls += 1
            self.elements += elements
            self.pairs += elements * elements // samples

    def add_flops(self, flops_by_precision: Mapping[str, float]) -> None:
        """Adds to the step's FLOPs, which makes it a counted step."""
        self.flops = flops = self.flops or {}
        for precision, count in flops_by_precision.items():
            flops[precision] = flops.get(precision, 0) + count

    def loss(self) -> float:
        """Returns the step's loss. The device must have finished the step."""
        return sum(read(loss) * factor for loss, factor in self.losses)

    def begin_evaluation(self) -> None:
        """Notes a call of the model for evaluation, and forgets the batches that were loaded for it."""
        self.pauses.add(EVALUATION)
        if not self.signature:
            self.loader, self.waits = [], []

    def add_step(self, other: OpenStep) -> None:
        """Notes that the calls and batches of another step have been repeated."""
        self.signature = hash((self.signature, other.signature))
        self.model += other.model
        self.calls += other.calls
        self.elements += other.elements
        self.pairs += other.pairs


def read(value: Any) -> float:
    """Returns an `OpenStep`'s number, calling it if it is a function. The device must have finished."""
    return float(value() if callable(value) else value)


def mean_per_step(steps: Iterable[Step], value: Callable[[Step], float]) -> float:
    """Returns the mean of a value over all the steps that these stand for."""
    total = count = 0.0
    for step in steps:
        total, count = total + value(step) * step.steps, count + step.steps
    return total / count


def weighted_quantile(weighted: Iterable[tuple[float, float]], share: float) -> float:
    """Returns the value that has this share of the weight below it. Each pair is a value and its weight."""
    pairs = sorted(weighted)
    weight_left = share * sum(weight for _, weight in pairs)
    for index, (value, weight) in enumerate(pairs[:-1]):
        weight_left -= weight
        if abs(weight_left) < 1e-9:
            return (value + pairs[index + 1][0]) / 2
        if weight_left < 0:
            return value
    return pairs[-1][0]


def time_quantile_s(steps: Iterable[Step], share: float) -> float:
    """Returns a quantile of the time of one step, such as the median for a share of 0.5."""
    samples = ((step.times_s or [step.time_s], step.steps) for step in steps)
    weighted = ((time_s, count / len(times_s)) for times_s, count in samples for time_s in times_s)
    return weighted_quantile(weighted, share)


def count_kinds(steps: Iterable[Step]) -> dict[int, float]:
    """Returns how many of these steps were of each kind."""
    kinds: Counter[int] = Counter()
    for step in steps:
        kinds.update(step.kinds)
    return dict(kinds)
