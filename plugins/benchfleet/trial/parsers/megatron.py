"""Megatron-LM and its forks. The first rank prints the arguments, and the last one the iterations."""

from __future__ import annotations

import math
import re

from benchfleet.schema.event import Event
from benchfleet.trial.parsers.base import Parser, Unreadable
from benchfleet.trial.parsers.megatron_arguments import NO_ARGUMENTS, Arguments, Uncountable
from benchfleet.trial.parsers.windows import StepWindows

_ITERATION = re.compile(r"(\.\d{6}\] +)?iteration +(\d+)/ *\d+ \|")
_FIELD = re.compile(r"\| ([^|:]{1,60}): +([^\s|]+) (?=\|)")
# One of several validation sets has a suffix.
_VALIDATION = re.compile(r"validation(\S{0,80}) loss at ([^|]{1,80})\|(?: lm loss value: (\S+))?")


class Megatron(Parser):
    hears_every_rank = True

    def __init__(self) -> None:
        self._arguments = Arguments()
        self._windows = StepWindows()
        self._first_step = self._second_step = 0
        self._samples = 0.0
        self._why_null: dict[str, str] = {}

    def parse(self, line: str) -> list[Event]:
        if "elapsed time per iteration" in line and (iteration := _ITERATION.search(line)):
            return self._iteration(int(iteration[2]), dict(_FIELD.findall(line)), bool(iteration[1]))
        if " loss at " in line and (validation := _VALIDATION.search(line)):
            suffix, when, loss = validation.groups()
            name = "test_loss" if "test" in when else "val_loss"
            return [Event(metrics={name: float(loss)} if loss and not suffix else None, resumes=True)]
        if "..." in line:
            self._arguments.read(line)
        return []

    def finish(self) -> list[Event]:
        full_batch = self._arguments.full_batch
        doubts = self._windows.finish(self._samples >= full_batch if full_batch and self._samples else None)
        return [*doubts, Event(why_null=self._why_null)] if self._why_null else doubts

    def _iteration(self, step: int, fields: dict[str, str], has_microseconds: bool) -> list[Event]:
        """Megatron stops this clock for evaluation and checkpoints."""
        try:
            in_seconds = fields.get("elapsed time per iteration (s)")
            step_s = float(in_seconds or float(fields["elapsed time per iteration (ms)"]) / 1000)
            samples = float(fields.get("global batch size") or self._arguments.count("global_batch_size"))
            length = float(fields.get("actual seqlen") or self._arguments.count("seq_length"))
            has_diverged = fields.get("number of nan iterations", "0") != "0"
            event = Event(
                step=step,
                throughput=(samples or 1) / step_s,
                throughput_unit="samples/s" if samples else "steps/s",
                loss=float(fields["lm loss"]) if "lm loss" in fields else math.nan if has_diverged else None,
                step_time_s=step_s,
                tokens_per_s=self._tokens_per_s(samples * length, step_s),
                flops_per_step=self._flops(fields, samples, step_s),
                compute_precision=self._arguments.precision,
            )
        except (KeyError, ValueError, ZeroDivisionError):
            raise Unreadable("this iteration has no usable time", ["throughput"]) from None
        self._samples, self._first_step = samples, self._first_step or step
        self._second_step = self._second_step or (step if step > self._first_step else 0)
        # From Core 0.16, whose times have microseconds, the first iteration gets a line of its own even in
        # a resumed job. Its time is also in the next line's.
        logs_first_alone = has_microseconds or (self._first_step == 1 and step > 2)
        includes_start_up = logs_first_alone and step == self._second_step
        return self._windows.add(event, includes_start_up, batch=samples * (length or 1))

    def _tokens_per_s(self, tokens: float, step_s: float) -> float | None:
        if why := self._arguments.why_no_tokens or (None if tokens else NO_ARGUMENTS):
            self._why_null["tokens_per_s"] = why
            return None
        return tokens / step_s

    def _flops(self, fields: dict[str, str], samples: float, step_s: float) -> float | None:
        """Returns a step's FLOPs with attention counted in full, as the probe counts it."""
        # The `TFLOPs` of Megatron-DeepSpeed are not read: they count work that is recomputed.
        if not (teraflops_per_s_per_gpu := float(fields.get("throughput per GPU (TFLOP/s/GPU)", 0))):
            self._why_null["flops_per_step"] = "Megatron prints its FLOPs only with --log-throughput."
            return None
        try:
            uncounted = samples * self._arguments.uncounted_flops_per_sample()
        except Uncountable as error:
            self._why_null["flops_per_step"] = f"Megatron's own FLOPs can leave out some attention. {error}"
            return None
        return 1e12 * teraflops_per_s_per_gpu * self._arguments.count("world_size") * step_s + uncounted
