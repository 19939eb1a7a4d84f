"""A step: while the job takes it, and as the log keeps it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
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
    samples: float = 0
    tokens: float = 0
    positions: float = 0
    """Tokens and padding."""


class Extent(NamedTuple):
    """Sums over a step's calls of its models, from which the FLOPs of a new shape can be worked out."""

    calls: float = 0
    elements: float = 0
    """In the input."""
    pairs: float = 0
    """Of elements within one sample, which attention's work grows with."""


class FlopCount(NamedTuple):
    """The FLOPs of one step."""

    kind: int
    flops_by_precision: dict[str, float]
    extent: Extent


class Step(NamedTuple):
    """One step, from the end of the one before. In a long run it is the mean of several that are alike."""

    number: int
    """Of the last of them."""
    ended_s: float
    time_s: float
    steps: float = 1
    """How many it stands for."""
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
    """Of a few of several steps, taken at random, for percentiles."""
    is_unbroken: bool = True
    """No other step came between them."""
    resumed_s: float = 0
    """How long a step took from its first forward pass, if its pause came before that."""


class OpenStep:
    """What sources have seen since the last step ended.

    A device runs behind its program. So a count of tokens, or a loss, can be a function that is called once
    the device has finished the step.
    """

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
        """By precision, if they were counted."""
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

    def begin_evaluation(self) -> None:
        """Notes a call of the model for evaluation. What loaders have just given was for that."""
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
    """Returns a number of an `OpenStep` that the device has finished."""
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
    left = share * sum(weight for _, weight in pairs)
    for place, (value, weight) in enumerate(pairs[:-1]):
        left -= weight
        if abs(left) < 1e-9:
            return (value + pairs[place + 1][0]) / 2
        if left < 0:
            return value
    return pairs[-1][0]


def time_quantile_s(steps: Iterable[Step], share: float) -> float:
    samples = ((step.times_s or [step.time_s], step.steps) for step in steps)
    return weighted_quantile(
        ((time_s, count / len(times_s)) for times_s, count in samples for time_s in times_s), share
    )


def count_kinds(steps: Iterable[Step]) -> dict[int, float]:
    """Returns how many of these steps were of each kind."""
    kinds: Counter[int] = Counter()
    for step in steps:
        kinds.update(step.kinds)
    return dict(kinds)
