"""What a trial keeps of its first steps' learning, by which two runs are compared."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

EARLY_STEPS = 10
"""How many steps are compared. Later, rounding has grown as large as most bugs."""
LearningVerdict = Literal["identical", "within noise", "differs", "unjudged"]
Sketch = Sequence[float]
"""A few fixed random projections of a tensor. Two sketches are about as far apart as their tensors."""


class TensorRecord(BaseModel, use_attribute_docstrings=True):
    """One tensor of trained weights in a learning run."""

    name: str
    size: int
    rms: float
    """The root mean square of its first values."""
    start: Sketch
    group: int | None = None
    """The index of its optimiser's group."""
    gradients: dict[int, Sketch] = {}
    """By step."""
    gradient_sizes: dict[int, Sketch] = {}
    """By step, the norm of its gradient's median row. It shows a small part, such as attention's queries."""
    moves: dict[int, Sketch] = {}
    """By step, how far it had moved from its start."""


class ModelRecord(BaseModel, use_attribute_docstrings=True):
    """What the probe saw within a PyTorch job's models in a learning run, on the first rank."""

    parameters: int = 0
    trained_parameters: int | None = None
    """None where ranks divide the weights."""
    tensor_count: int = 0
    tensors: list[TensorRecord] = []
    """Those that are trained, or a sample of them."""
    groups: dict[int, list[dict[str, float]]] = {}
    """By step, the settings of each of the optimisers' groups, such as `lr`."""
    first_batch: Sketch | None = None
    first_shape: list[int] = []
    repeats_batch: bool = False
    """Whether the second step was given the first batch again."""
    stream_workers: int | None = None
    """The workers of an iterable dataset, whose number decides the order of its samples."""
    overflowed_at: int | None = None
    """The first step whose update fp16's gradient scaler skipped."""


class LearningRecord(BaseModel, use_attribute_docstrings=True):
    """A trial's early losses and, in a learning run, what happened to its weights."""

    source: Literal["probe", "report"]
    losses: list[float | None]
    """None is a loss that was not finite."""
    steps: list[int] | None = None
    """The step of each loss, or None where the job doesn't say."""
    model: ModelRecord | None = None
