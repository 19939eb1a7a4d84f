"""torchtitan's log. Its `tps` and `tflops` are of one device."""

from __future__ import annotations

import math
import re
from typing import cast

from benchfleet.schema.event import ComputePrecision, Event
from benchfleet.trial.figures.peaks import known_precision
from benchfleet.trial.parsers.base import Line, Parser, StepWindows, without_colours

STEP = r"step: +(\d+) +loss: +(\S+) .{0,120}?[tw]ps: +([\d,]+)(?: +tflops: +([\d,.]+))?"
_STEP = re.compile(rf"(validate )?{STEP}")
_MESH = re.compile(r"Building \d-D device mesh with .{0,200}\[([\d, ]*)\]")
# Experts are spread over the devices of the other dimensions, and add none.
_DEGREE = re.compile(r"\b(?:pp|dp_replicate|dp_shard|cp|tp)=(\d+)")
_BATCH = re.compile(r"global batch size (\d+), .{0,60}?sequence length (\d+)|(\d+) tokens per train step")
# What each converter to a low precision has logged, in any release.
_CONVERTER = re.compile(r"(?:Float8|MX).{0,30} (?:active|enabled).*|(?:Swapped to|Converted) .*")
_LOW_PRECISION = re.compile(r"(?i)(?:mx|nv)?(?:fp|float)[468]|(?-i:\bMX)")
# A checkout has no version, so this also knows the line that came with the new count.
_MASKS_ATTENTION = re.compile(r"torchtitan version: (?:0\.(?:[5-9]|\d\d)|[1-9])|architecturally active param")
_WHY_NO_FLOPS = (
    "From version 0.5, torchtitan's FLOPs leave out masked attention, and its log doesn't tell how much."
)


class TorchTitan(Parser):
    """Reads each window of steps, and multiplies one device's rates by the size of the device mesh."""

    def __init__(self) -> None:
        self._windows = StepWindows()
        self._devices: int | None = None
        self._tokens_per_step: int | None = None
        self._is_bf16 = True
        self._low_precisions: set[str] = set()
        self._masks_attention = False

    def wording(self, line: Line) -> str:
        """Returns the line with its labels, since without the logger's prefix `step: ` looks like one."""
        return without_colours(line.as_printed)

    def parse(self, line: str) -> list[Event]:
        if "ps: " in line and (match := _STEP.search(line)):
            validates, step, loss, tokens_per_s, tflops = match.groups()
            if validates:
                return [Event(metrics={"val_loss": float(loss)}, resumes=True)]
            # It gives no MFU of its own for a low precision, as its peaks are those of bf16.
            self._is_bf16 &= "mfu: N/A" not in line
            tflops = "0" if self._masks_attention or not tflops else tflops
            rates = (float(text.replace(",", "")) for text in (tokens_per_s, tflops))
            return self._windows.add(self._step(int(step), float(loss), *rates))
        if mesh := _MESH.search(line):
            self._devices = math.prod(map(int, re.findall(r"\d+", mesh[1])))
        elif "device mesh with parallelism" in line and (degrees := _DEGREE.findall(line)):
            self._devices = math.prod(map(int, degrees))
        elif batch := _BATCH.search(line):
            self._tokens_per_step = math.prod(map(int, filter(None, batch.groups())))
        elif (converter := _CONVERTER.search(line)) and (names := _LOW_PRECISION.findall(converter[0])):
            self._is_bf16 = False
            self._low_precisions |= {name.lower() for name in names} - {"mx"}
        elif _MASKS_ATTENTION.search(line):
            self._masks_attention = True
        return []

    def finish(self) -> list[Event]:
        return [Event(why_null={"flops_per_step": _WHY_NO_FLOPS})] if self._masks_attention else []

    def _precision(self) -> ComputePrecision | None:
        """Returns the narrowest that a converter named. None leaves the choice to the job's label."""
        if self._is_bf16:
            return "bf16"
        return cast("ComputePrecision | None", known_precision(" ".join(self._low_precisions)))

    def _step(self, step: int, loss: float, tokens_per_s_per_gpu: float, tflops: float) -> Event:
        tokens_per_s = tokens_per_s_per_gpu * (self._devices or 0)
        step_s = self._tokens_per_step / tokens_per_s if self._tokens_per_step and tokens_per_s else None
        flops_per_step = 1e12 * tflops * (self._devices or 0) * (step_s or 0)
        return Event(
            step=step,
            loss=None if loss < 0 else loss,  # Only a pipeline's last stage knows the loss.
            throughput=tokens_per_s or tokens_per_s_per_gpu,
            throughput_unit="tokens/s" if self._devices else "tokens/s/GPU",
            tokens_per_s=tokens_per_s or None,
            tokens_per_s_per_gpu=None if self._devices else tokens_per_s_per_gpu,
            step_time_s=step_s,
            flops_per_step=flops_per_step or None,
            flops_per_s_per_gpu=None if flops_per_step else 1e12 * tflops or None,
            compute_precision=self._precision(),
        )
