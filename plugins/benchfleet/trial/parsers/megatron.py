"""The log of Megatron-LM and its forks."""

from __future__ import annotations

import math
import re

from benchfleet.schema.event import ComputePrecision, Event
from benchfleet.trial.parsers.base import Parser, StepWindows, Unreadable

_ARGUMENT = re.compile(r" (\w{1,64}) \.{3,} (\S.{0,2000})")
_MOST_ARGUMENTS = 5000
# Megatron has counted half of attention's scores since March 2025, and so from Core 0.12. Its log gives no
# version, but it prints every argument, and the first of these came on the same day as that change.
_ARGUMENTS_SINCE_HALVING = {"moe_router_dtype", "fp8_recipe", "mtp_num_layers"}
_PADS_SEQUENCES = ("sft", "use_varlen_dataset", "sequence_packing_scheduler")
# With these, Megatron counts attention over lengths or layers that its log doesn't give.
_HIDES_ATTENTION = (
    *_PADS_SEQUENCES,
    *("dataloader_inter_document_masking", "rl_use_sequence_packing"),
    *("decoder_seq_length", "heterogeneous_layers_config_path"),
)
# In a hybrid's pattern, `*` is attention. The others are layers without it, and separators.
_PLAIN_PATTERN = re.compile(r"[*MGKE|/-]+")
_NO_ARGUMENTS = "The log lacks Megatron's arguments, which its first rank prints."
_ITERATION = re.compile(r"(\.\d{6}\] +)?iteration +(\d+)/ *\d+ \|")
_FIELD = re.compile(r"\| ([^|:]{1,60}): +([^\s|]+) (?=\|)")
# One of several validation sets has a suffix.
_VALIDATION = re.compile(r"validation(\S{0,80}) loss at ([^|]{1,80})\|(?: lm loss value: (\S+))?")


class Megatron(Parser):
    """Reads the iterations, which the last rank prints, with the arguments, which the first one prints."""

    hears_every_rank = True

    def __init__(self) -> None:
        self._arguments = _Arguments()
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
        """Returns a window's events. Megatron stops its clock for evaluation and checkpoints."""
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
        if why := self._arguments.why_no_tokens or (None if tokens else _NO_ARGUMENTS):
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
        except _Uncountable as error:
            self._why_null["flops_per_step"] = f"Megatron's own FLOPs can leave out some attention. {error}"
            return None
        return 1e12 * teraflops_per_s_per_gpu * self._arguments.count("world_size") * step_s + uncounted


class _Uncountable(ValueError):
    """The arguments don't tell how much attention Megatron's FLOPs leave out. The message says why."""


class _Arguments:
    """The arguments that Megatron prints before it trains, and what follows from them."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}

    def read(self, line: str) -> None:
        if (argument := _ARGUMENT.search(f" {line}")) and len(self._values) < _MOST_ARGUMENTS:
            self._values[argument[1]] = argument[2].strip()

    def count(self, name: str) -> int:
        """Returns a whole number, or 0 if the log has none of this name."""
        text = self._values.get(name, "")
        return int(text) if text.isdecimal() else 0

    @property
    def precision(self) -> ComputePrecision | None:
        if self._given("fp4"):
            return "fp4"
        if self._given("fp8"):
            return "mxfp8" if self._given("fp8_recipe") == "mxfp8" else "fp8"
        # These choose each layer's precision in a file, which only the job's label can speak for.
        if self._first_given("te_precision_config_file", "kitchen_config_file", "kitchen_recipe_number"):
            return None
        return "bf16" if self._given("bf16") else "fp16" if self._given("fp16") else None

    @property
    def full_batch(self) -> int:
        """The batch that a ramp ends at, or 0 if there is no ramp or its end is not known."""
        if stages := re.findall(r"([\d.]+)([KMBT]?):(\d+)", self._given("step_batch_size_schedule").upper()):
            return int(max(stages, key=lambda at: float(at[0]) * 1000 ** " KMBT".index(at[1] or " "))[2])
        is_exact = self._given("rampup_batch_size") and not self._given("decrease_batch_size_if_needed")
        return self.count("global_batch_size") if is_exact else 0

    @property
    def why_no_tokens(self) -> str | None:
        if name := self._first_given(*_PADS_SEQUENCES):
            return f"With Megatron's {name}, a sample has fewer tokens than seq_length."
        return None

    def uncounted_flops_per_sample(self) -> int:
        """Returns the FLOPs of masked attention that Megatron's figure leaves out. Raises _Uncountable."""
        if not all(map(self.count, ("world_size", "seq_length", "num_attention_heads", "num_layers"))):
            raise _Uncountable(_NO_ARGUMENTS)
        is_latent = self._given("multi_latent_attention")
        if not self._values.keys() & _ARGUMENTS_SINCE_HALVING:
            if is_latent:
                raise _Uncountable("Before Core 0.12, it counts latent attention as the ordinary kind.")
            return 0
        if name := self._first_given(*_HIDES_ATTENTION):
            raise _Uncountable(f"With {name}, the log doesn't tell how much.")
        # A score takes a product over a key's dimensions, and weighs a value's.
        dimensions = (
            ("qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim") if is_latent else ("kv_channels",) * 2
        )
        if not self.count(dimensions[0]):
            raise _Uncountable(_NO_ARGUMENTS)
        scores = self._attention_layers() * self.count("num_attention_heads") * self.count("seq_length") ** 2
        # Half of the scores, at 2 FLOPs a dimension, once forward and twice backward.
        return 3 * scores * sum(map(self.count, dimensions))

    def _attention_layers(self) -> int:
        layers, variant = self.count("num_layers"), self._given("experimental_attention_variant")
        if pattern := self._given("hybrid_layer_pattern") or self._given("hybrid_override_pattern"):
            is_counted_as_hybrid = self._first_given("hybrid_layer_pattern", "is_hybrid_model")
            is_plain = _PLAIN_PATTERN.fullmatch(pattern) and not self._given("multi_latent_attention")
            if not (is_counted_as_hybrid and is_plain):
                raise _Uncountable("For this hybrid's layers, the log doesn't tell how much.")
            return pattern.count("*")
        if self._given("is_hybrid_model"):
            return round(layers * float(self._given("hybrid_attention_ratio") or 0))
        if not variant:
            return layers + self.count("mtp_num_layers")
        # Every nth layer has full attention, and the others a linear kind.
        if variant.startswith(("gdn", "gated_delta_net")) and not self.count("mtp_num_layers"):
            if every := self.count("linear_attention_freq"):
                return layers // every
            if len(is_linear := re.findall("[01]", self._given("linear_attention_freq"))) == layers:
                return is_linear.count("0")
        raise _Uncountable(f"With {variant} attention, the log doesn't tell how much.")

    def _given(self, name: str) -> str:
        """Returns the value, or "" for an argument that is absent or switched off."""
        value = self._values.get(name, "")
        return "" if value in ("None", "False") else value

    def _first_given(self, *names: str) -> str | None:
        return next(filter(self._given, names), None)
