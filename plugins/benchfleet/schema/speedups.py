"""Where a trial's step goes, and the speed-ups that the probe can apply to its script."""

from __future__ import annotations

from typing import Literal, get_args

from pydantic import BaseModel

SpeedupName = Literal[
    "tf32", "bf16", "fused_optimizer", "channels_last", "cudnn_benchmark", "compile", "loader"
]
SPEEDUPS: tuple[SpeedupName, ...] = get_args(SpeedupName)
APPLY_PARAMETER = "probe.apply"
"""The parameter of a case that has its speed-ups, joined by commas. No variable can have this name."""


class Speedup(BaseModel, use_attribute_docstrings=True):
    """What the probe did about one speed-up, or could do."""

    name: SpeedupName
    state: Literal["applied", "available", "unsafe", "already_on", "not_applicable"]
    """It is `available` if it would change the script, and was not asked for.

    It is `unsafe` if it also could break the script later than a check of learning would see.
    """
    reason: str | None = None
    """Why it changes nothing, or how it could break the script."""
    lines: list[str] = []
    """The Python that keeps it without the probe, with comments that say where it goes."""


class StepPart(BaseModel, use_attribute_docstrings=True):
    """One part of a steady step's time. A trial's parts don't overlap."""

    kind: str
    """Such as `data`, `gpu_idle` or `precision`."""
    name: str
    """What the time goes to, in words."""
    time_s: float
    """The time in the mean step."""
    share_pct: float
    advice: str | None = None
    """The next thing to try, such as `--apply loader`."""
    speedups: list[SpeedupName] = []
    """Those that address it and are available, the likeliest first."""
