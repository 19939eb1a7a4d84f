"""Every change to how benchfleet itself measures, and the trials and metrics that it can move.

A trial stores the names of the corrections that its figures have. Two values of a metric were measured alike
if their trials have the same corrections of that metric.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from benchfleet.schema.metrics import METRICS, STEP_METRICS, Metric


@dataclass(frozen=True)
class Correction:
    """One change to how benchfleet measures."""

    name: str
    """It is stored, so it never changes. A later correction of the same thing gets a new entry."""
    summary: str
    metrics: Collection[str]
    traits: Collection[str] = ()
    """It applies to jobs with any of these, as `traits_of` names them. With none, it applies to every job."""
    is_of_raw_files: bool = True
    """It changed what a host records, so deriving an earlier trial again can't give it this correction."""
    moves_own_metrics: bool = False

    def moves(self, metric: Metric) -> bool:
        """Returns whether it can change this metric's value."""
        return self.moves_own_metrics if metric.is_own else metric.name in self.metrics


_OF_THE_WORK = frozenset(
    {*STEP_METRICS, "throughput", "throughput_outlier_ratio", "mfu_pct", "loss", "learning"}
    | {"gpu_energy_per_step_j", "gpu_energy_per_sample_j", "gpu_energy_per_token_j"}
    | {"cost_per_step_usd", "cost_per_million_tokens_usd", "memory_growth_bytes_per_step"}
    # The findings that make a trial suspect follow from these figures.
    | {"untrusted_pct"}
)

CORRECTIONS = (
    Correction("probe_log_2", "the probe sees steps and batches differently", _OF_THE_WORK, ["probe"]),
    Correction(
        "probe_rates_2",
        "the probe's rates leave out other time",
        _OF_THE_WORK,
        ["probe"],
        is_of_raw_files=False,
    ),
    Correction(
        "probe_stop_2",
        "the probe stops the job at another point",
        {*METRICS, "missed_target_pct"},
        ["probe.stop_after_steps", "probe.stop_within_pct"],
        moves_own_metrics=True,
    ),
    Correction(
        "parsers_2",
        "the job's log is read differently",
        {*_OF_THE_WORK, "samples"},
        ["parser.megatron", "parser.deepspeed", "parser.torchtitan", "parser.auto"],
    ),
    Correction(
        "bars_2",
        "the job's progress bar is read whole",
        {*_OF_THE_WORK, "samples", "accuracy"},
        ["parser.lightning", "parser.huggingface", "parser.auto"],
        moves_own_metrics=True,
    ),
    Correction("demo_steps_2", "the demo chooses its steps for the machine", METRICS, ["sized_demo"]),
    Correction("mask_rcnn_2", "Mask R-CNN's heads get a fixed number of boxes", METRICS, ["mask_rcnn"]),
    Correction("gnmt_padding_2", "GNMT pads real sentences to one length", METRICS, ["gnmt_on_text"]),
    Correction(
        "fair_share_2",
        "a job on a shared node asks for its share of CPUs and memory",
        {*METRICS, "untrusted_pct"},
        ["shared_node"],
        moves_own_metrics=True,
    ),
    Correction("peaks_2", "more cards and precisions have a peak", ["mfu_pct"], is_of_raw_files=False),
    # A bar that now shows can give a figure that was NULL, which gates must not wait for, but it moves none.
    Correction("terminal_2", "the job's terminal has a size", []),
    Correction("verdicts_2", "more faults make a trial untrusted", ["untrusted_pct"]),
    Correction(
        "unphased_rate_2",
        "a rate of samples with no phase leaves out start-up",
        ["throughput", "throughput_outlier_ratio", "gpu_energy_per_sample_j"],
        ["unphased_rate"],
        is_of_raw_files=False,
    ),
)


def traits_of(
    parser: str | None,
    probe_options: Iterable[str] | None,
    command: Collection[str] = (),
    has_a_share: bool = False,
) -> set[str]:
    """Returns what decides which corrections apply to a job. `probe_options` is None without the probe.

    `command` has the job's words as written, and the values that its placeholders can stand for.
    """
    of_probe = [] if probe_options is None else ["probe", *(f"probe.{name}" for name in probe_options)]
    is_sized_demo = "{workloads}/next_letter.py" in command and "--steps-from" in command
    trainer = " ".join(command) if "{workloads}/train.py" in command else ""
    others = {
        "sized_demo": is_sized_demo,
        "mask_rcnn": "maskrcnn" in trainer,
        "gnmt_on_text": "gnmt" in trainer and "--data" in trainer and "synthetic" not in trainer,
        "shared_node": has_a_share,
    }
    return {f"parser.{parser}", *of_probe, *(trait for trait, has_it in others.items() if has_it)}


def corrections_of_new_trial(traits: set[str]) -> str | None:
    """Returns `corrections` for a trial that this version measures."""
    return _stored(one.name for one in CORRECTIONS if _applies(one, traits))


def corrections_after_deriving(recorded: str | None, traits: set[str]) -> str | None:
    """Returns `corrections` for a trial that this version derives from the raw files of any version."""
    added = (one.name for one in CORRECTIONS if not one.is_of_raw_files and _applies(one, traits))
    return _stored([*_names(recorded), *added])


def corrections_moving(metric: Metric, corrections: str | None) -> frozenset[str]:
    """Returns the names of those among a trial's `corrections` that can move this metric."""
    return frozenset(_names(corrections)) & {one.name for one in CORRECTIONS if one.moves(metric)}


def describe_corrections(names: Collection[str]) -> str:
    """Returns a phrase that says what these corrections changed."""
    summaries = ", and ".join(one.summary for one in CORRECTIONS if one.name in names)
    return f"benchfleet's own method ({summaries})"


def _applies(correction: Correction, traits: set[str]) -> bool:
    return not correction.traits or not traits.isdisjoint(correction.traits)


def _names(corrections: str | None) -> list[str]:
    return corrections.split(",") if corrections else []


def _stored(names: Iterable[str]) -> str | None:
    return ",".join(sorted(set(names))) or None
