"""A job's steady rates, memory growth and findings, from the steps that the probe saw."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from benchfleet.schema.measurement import Finding, Measurement
from benchfleet.schema.record import Record
from benchfleet.trial.figures.findings import make_finding
from benchfleet.trial.figures.peaks import known_precision
from benchfleet.trial.figures.steady_rates import SteadyRates
from benchfleet.trial.figures.step_parts import step_parts
from benchfleet.trial.figures.step_work import SteadyRank, add_flops, add_sizes, batch_size_fit, why_gave_up
from benchfleet.trial.probe.folder import Rank
from benchfleet.trial.probe.inside import steady as rule
from benchfleet.trial.probe.inside.steps import (
    COMPILING,
    COUNTING,
    EPOCH_START,
    GENERATING,
    Step,
    mean_per_step,
    time_quantile_s,
    weighted_quantile,
)

# Memory grows only if it moves by this many times its scatter, and leaks only if by much, and evenly.
_LEAST_NOISE_RATIO = 6
_LEAST_LEAK_BYTES, _LEAST_LEAK_SHARE = 16 * 2**20, 0.02
_MOST_UNEVEN_RATIO = 4
_QUARTERS = 4
_NOT_LOADED = "No process of the job loaded the probe and imported PyTorch, JAX or Keras."
_NO_UPDATE = (
    "No weights were updated. If the job only runs its model, give it `mode: inference`, "
    "or `measure --mode inference`."
)
_NO_INFERENCE = "No model was called without gradients, which is a step in `mode: inference`."
_TOO_FEW_READINGS = "Memory was not read four times in the steady steps."
_SHORTEST_SPAN_S, _MOST_SPANS = 0.5, 100
_NOTABLE_SHARE = 0.1
_LEAST_DRIFT_RATIO, _LEAST_DRIFT_STEPS = 1.5, 40
_LEAST_RECOMPILATIONS, _MOST_WARM_UP_COMPILING_STEPS = 2, 5
_LEAST_JOB_READINGS = 12
# Labels, and what the probe may count under them. Frameworks multiply fp32 in TF32 by default.
_SAME_PRECISION = {("fp32", "tf32"), ("mxfp8", "fp8")}


class _Growth(NamedTuple):
    bytes_per_step: float
    is_leak: bool
    """Whether memory grew by much, and at about the same rate from start to end."""


class ProbedSteps:
    """The steps that the probe saw on a job's ranks, and the figures that follow from them.

    Steps are timed on the first rank, since ranks end each step together. Work is added over all ranks.
    """

    def __init__(self, ranks: Sequence[Rank], record: Record) -> None:
        self._record, self._all_ranks = record, ranks
        self._options: Mapping[str, float] = record.probe or {}
        self.why_untimed = _why_untimed(ranks, record)
        by_rank = [] if self.why_untimed else rule.with_shared_pauses([rank.timed for rank in ranks])
        self._timed = by_rank[0] if by_rank else ()
        self._steady = rule.steady_state(self._timed)
        if not self._steady.steps:
            self.why_untimed = self.why_untimed or "The job took too few steps: the first two are warm-up."
        seen = [SteadyRank(rank, self._steady.among(timed)) for rank, timed in zip(ranks, by_rank)]
        is_whole = seen and len(seen) == ranks[0].ranks and all(steps for _, steps in seen)
        self._ranks = seen if is_whole else []
        """Empty unless every rank's steady steps were seen."""
        growths = [_growth_of(_readings(steps, "gpu_allocated_bytes")) for _, steps in self._ranks]
        self._gpu_growth = max(filter(None, growths), default=None)

    @property
    def measured_at_s(self) -> float | None:
        """When the last measured step ended if the probe stopped the job, or else None."""
        return self._timed[-1].ended_s if self._timed and self._all_ranks[0].is_measured else None

    @property
    def last_loss(self) -> float | None:
        """The mean of the ranks' last losses, which is not finite if one of them isn't."""
        by_rank = [_last_loss(rank) for rank in self._all_ranks if "loss" not in rank.unknown]
        losses = [loss for loss in by_rank if loss is not None]
        return sum(losses) / len(losses) if losses and self._timed else None

    def steady_rates(self) -> SteadyRates:
        """Returns the figures of the steady steps, each with a reason where it is missing."""
        rates = SteadyRates(why_null_otherwise=self.why_untimed or "Some ranks' steps were not seen.")
        if not self._timed:
            return rates
        first, no_compiling = self._all_ranks[0], self._all_ranks[0].unknown.get("compiling")
        main_steps = sum(step.steps for step in rule.main_stage(self._timed))
        of_other_models = sum(step.steps for step in self._timed) - main_steps
        rates.figures["steps"] = (first.steps or self._timed[-1].number) - of_other_models
        rates.figures["first_step_s"] = self._timed[0].ended_s - self._record.started_s
        no_timing = no_compiling or "The probe's log has nothing on compiling."
        rates.put("compile_s", None if no_compiling else first.compile_s, no_timing)
        if not (steps := self._steady.steps):
            return rates
        rates.steps_per_s, rates.spans_s = 1 / self._steady.step_s, _spans_s(self._steady)
        rates.figures["step_time_p50_s"] = time_quantile_s(steps, 0.5)
        rates.figures["step_time_p99_s"] = time_quantile_s(steps, 0.99)
        rates.figures["paused_pct"] = 100 * sum(self._paused_shares().values())
        is_seen = rates.figures["compile_s"] is not None
        rates.put("recompilations", self._recompilations() if is_seen else None, no_timing)
        if self._ranks:
            self._add_waiting(rates)
            self._add_gpu_memory(rates)
            add_sizes(rates, self._ranks)
            add_flops(rates, self._ranks)
        return rates

    def describe(self, trial: Measurement) -> None:
        """Adds to the trial what is not a rate: the slowest rank, memory growth, parts and findings."""
        lags_s = self._lags_s()
        trial.slowest_rank = self._ranks[lags_s.index(max(lags_s))].rank.rank if lags_s else None
        versions = (rank.framework_version for rank in self._all_ranks)
        trial.framework_version = trial.framework_version or next(filter(None, versions), None)
        trial.step_parts = step_parts(self._all_ranks[0], self._steady, trial.speedups) if self._timed else []
        growth = self._host_growth()
        why = self.why_untimed or _TOO_FEW_READINGS
        trial.set_metric("memory_growth_bytes_per_step", growth and growth.bytes_per_step, why)
        if trial.status == "succeeded":
            findings = [*self._step_findings(), *self._job_findings(trial, growth)]
            trial.findings += [make_finding(*finding) for finding in findings]
            trial.findings += self._label_findings(trial) if self._ranks else ()

    def _add_waiting(self, rates: SteadyRates) -> None:
        shares = [
            mean_per_step(steps, lambda s: s.wait_s) / mean_per_step(steps, lambda s: s.time_s)
            for _, steps in self._ranks
        ]
        why = why_gave_up(self._ranks, "waits")
        share = None if why else 100 * max(shares) or None
        rates.put("data_wait_pct", share, why or "The steady steps used no DataLoader.")

    def _add_gpu_memory(self, rates: SteadyRates) -> None:
        """Adds the allocator's peak and growth, each of the worst rank."""
        peaks_bytes = [rank.gpu_allocated_peak_bytes or 0 for rank, _ in self._ranks]
        why = why_gave_up(self._ranks, "memory") or "No allocator of GPU memory was seen."
        rates.put("gpu_allocated_peak_bytes", max(peaks_bytes) or None, why)
        growth = self._gpu_growth and self._gpu_growth.bytes_per_step
        why = _TOO_FEW_READINGS if max(peaks_bytes) else why
        rates.put("gpu_allocated_growth_bytes_per_step", growth, why)

    def _host_growth(self) -> _Growth | None:
        """Returns the growth of host memory, from the host's readings if they are enough.

        Those cover a loader's workers too. In a short run, the ranks' own readings are added up instead.
        """
        if not (window := self._steady.window):
            return None
        ends_s = [step.ended_s - self._record.started_s for step in window]
        readings = [
            (window[bisect_left(ends_s, reading.t_s)].number, reading.allocated_bytes)
            for reading in self._record.job_memory
            if ends_s[0] <= reading.t_s <= ends_s[-1] and reading.allocated_bytes
        ]
        if len({number for number, _ in readings}) >= _LEAST_JOB_READINGS:
            return _growth_of(readings)
        by_rank = [_growth_of(_readings(steps, "memory_bytes")) for _, steps in self._ranks]
        if not (growths := list(filter(None, by_rank))) or len(growths) < len(by_rank):
            return None
        rates_bytes, leaks = zip(*growths)
        return _Growth(sum(rates_bytes), any(leaks))

    def _recompilations(self) -> float:
        """Returns how many steps compiled after the warm-up, which is capped as noise can lengthen it."""
        steps, first_steady = rule.main_stage(self._timed), self._steady.window[0].number
        first = min(first_steady, steps[0].number + _MOST_WARM_UP_COMPILING_STEPS)
        return sum(step.steps for step in steps if step.pause == COMPILING and step.number >= first)

    def _paused_shares(self) -> dict[str, float]:
        """Returns each pause's share of the steady window. Counting FLOPs is not the job's time."""
        paused_s = self._steady.paused_s
        window_s = sum(step.time_s * step.steps for step in self._steady.window) - paused_s.pop(COUNTING, 0)
        return {pause: time_s / window_s for pause, time_s in paused_s.items()}

    def _lags_s(self) -> list[float]:
        lags_s = [
            weighted_quantile(((step.lag_s, step.steps) for step in steps), 0.5) for _, steps in self._ranks
        ]
        return lags_s if len(lags_s) > 1 and all(lags_s) else []

    def _step_findings(self) -> Iterator[tuple[str, str]]:
        """Yields the code and evidence of each finding about which steps the rates rest on."""
        if self.why_untimed:
            yield "steps_unseen", self.why_untimed
            return
        steady, steps = self._steady, self._all_ranks[0].steps or 0
        if steps > 1.01 * (timed := max(step.number for step in self._timed)) + 1:
            yield "steps_unseen", f"Only the first {timed:,} of {steps:,} steps were timed."
        if sum((shares := self._paused_shares()).values()) > _NOTABLE_SHARE:
            named = ", ".join(f"{pause} ({share:.0%})" for pause, share in shares.items() if share >= 0.01)
            yield "steps_paused", f"Rates leave out a part of the training's time: {named}."
        for pause in sorted({step.pause for step in steady.steps if step.pause} - {EPOCH_START}):
            how_often = "Every few steps include" if pause == GENERATING else "Nearly every step includes"
            yield "pauses_counted", f"{how_often} {pause}, so rates count it as training."
        if (within_pct := self._options.get("stop_within_pct")) and rule.error_pct(steady.steps) > within_pct:
            yield "steps_imprecise", f"The step time is not known to within {within_pct:g}%."
        if drift_s := _drift_s(steady.steps):
            evidence = "The first steady steps took {:.3g} s, and the last {:.3g} s.".format(*drift_s)
            yield "steps_drifted", evidence
        times_s = rule.usual_times_s(self._timed, lambda step: step.stage)
        steady_s = sum(times_s[stage] for stage in {step.stage for step in steady.window})
        if sum(times_s.values()) - steady_s > _NOTABLE_SHARE * sum(times_s.values()):
            first, last = (steady.window[n].number for n in (0, -1))
            evidence = f"The job ran several models. Its figures are of steps {first:,} to {last:,}."
            yield "several_models", evidence

    def _label_findings(self, trial: Measurement) -> Iterator[Finding]:
        """Yields a finding for each of the job's labels that its steps contradict."""
        rates = self.steady_rates()
        label, seen = known_precision(trial.precision), rates.precision
        if label and seen and label != seen and (label, seen) not in _SAME_PRECISION:
            yield make_finding(
                "mislabelled", f"Its precision is {trial.precision}, but it multiplied in {seen}."
            )
        if any(rank.trains for rank in self._all_ranks):
            yield make_finding("mislabelled", "Its mode is inference, but it trained between its steps.")
        if trial.batch_size and rates.figures["samples_per_step"] and "samples_per_step" not in self._options:
            fit = batch_size_fit(self._ranks, trial.batch_size, trial.gpu_count, trial.node_count)
            if fit != "exact":
                samples = rates.figures["samples_per_step"]
                evidence = f"Its batch_size per GPU is {trial.batch_size}, but a step has {samples:g} in all."
                yield make_finding("mislabelled", evidence, only_informs=fit == "possible")

    def _job_findings(self, trial: Measurement, host_growth: _Growth | None) -> Iterator[tuple[str, str]]:
        """Yields the code and evidence of each finding about the job itself."""
        # A delay before the forward pass is in the lag twice.
        lags_s = self._lags_s()
        if lags_s and (max(lags_s) - min(lags_s)) / 2 > _NOTABLE_SHARE * self._steady.step_s:
            yield "slow_rank", f"The other ranks wait for rank {trial.slowest_rank} in most steps."
        if (trial.recompilations or 0) >= _LEAST_RECOMPILATIONS:
            yield "recompiling", f"The job compiled in {trial.recompilations:,.0f} steps after its warm-up."
        for memory, growth in (("host's", host_growth), ("GPU's", self._gpu_growth)):
            if growth and growth.is_leak:
                evidence = f"Each step kept {growth.bytes_per_step:,.0f} more bytes of the {memory} memory."
                yield "memory_leak", evidence
        if why := next((rank.forced_exit for rank in self._all_ranks if rank.forced_exit), None):
            yield "exit_forced", f"The probe ended the job at once, after it was measured. {why}"


def _why_untimed(ranks: Sequence[Rank], record: Record) -> str | None:
    if record.probe_sha256 is None:
        return _NOT_LOADED
    if not ranks:
        return _NO_INFERENCE if record.described.mode == "inference" else _NO_UPDATE
    if len({rank.rank for rank in ranks}) < len(ranks):
        return "Several processes took steps that are not the ranks of one job, or the job started again."
    return ranks[0].unknown.get("steps")


def _last_loss(rank: Rank) -> float | None:
    if rank.last_loss is not None:
        return rank.last_loss
    return next((step.loss for step in reversed(rule.main_stage(rank.timed)) if step.loss is not None), None)


def _readings(steps: Sequence[Step], field: str) -> list[tuple[float, float]]:
    return [(step.number, getattr(step, field)) for step in steps if getattr(step, field) is not None]


def _drift_s(steps: Sequence[Step]) -> tuple[float, float] | None:
    """Returns the median step in the first and the last quarter of the time, if those differ by much."""
    elapsed_s = list(accumulate(step.time_s * step.steps for step in steps))
    early = [step for step, at_s in zip(steps, elapsed_s) if at_s <= elapsed_s[-1] / 4]
    late = [step for step, at_s in zip(steps, elapsed_s) if at_s > elapsed_s[-1] * 3 / 4]
    if min(sum(step.steps for step in part) for part in (early, late)) < _LEAST_DRIFT_STEPS / 4:
        return None
    times_s = time_quantile_s(early, 0.5), time_quantile_s(late, 0.5)
    return times_s if max(times_s) >= _LEAST_DRIFT_RATIO * min(times_s) else None


def _spans_s(steady: rule.SteadyState) -> list[tuple[float, float]]:
    """Returns the longest runs of steady steps, if a GPU's sensor can tell them from the pauses."""
    spans_s: list[tuple[float, float]] = []
    last_number = None
    for step in (step for step in steady.window if step.is_unbroken and step.pause not in steady.left_out):
        goes_on = step.number - step.steps == last_number
        start_s = spans_s.pop()[0] if goes_on else step.ended_s - step.time_s * step.steps
        spans_s.append((start_s, step.ended_s))
        last_number = step.number
    longest = sorted(spans_s, key=lambda span_s: span_s[0] - span_s[1])[:_MOST_SPANS]
    return sorted((start_s, end_s) for start_s, end_s in longest if end_s - start_s >= _SHORTEST_SPAN_S)


def _growth_of(readings: Sequence[tuple[float, float]]) -> _Growth | None:
    """Returns the middle slope between the quarters of these steps and bytes, or None if they are too few.

    It is 0 unless all of them go the same way, by more than the readings scatter. So one jump, as when a
    cache is filled, is no growth.
    """
    if (count := len(readings)) < _QUARTERS:
        return None
    quarters = (readings[n * count // _QUARTERS : (n + 1) * count // _QUARTERS] for n in range(_QUARTERS))
    middles = [(median(step for step, _ in part), median(size for _, size in part)) for part in quarters]
    if len({step for step, _ in middles}) < _QUARTERS:
        return None
    slopes = [(late[1] - early[1]) / (late[0] - early[0]) for early, late in zip(middles, middles[1:])]
    slope = median(slopes)
    offsets_bytes = [size - slope * step for step, size in readings]
    usual_bytes = median(offsets_bytes)
    noise_bytes = median(abs(offset - usual_bytes) for offset in offsets_bytes)
    total_bytes = slope * (readings[-1][0] - readings[0][0])
    if min(slopes) <= 0 <= max(slopes) or abs(total_bytes) <= _LEAST_NOISE_RATIO * noise_bytes:
        return _Growth(0, False)
    is_much = total_bytes >= max(_LEAST_LEAK_BYTES, _LEAST_LEAK_SHARE * middles[0][1])
    return _Growth(slope, is_much and max(slopes) <= _MOST_UNEVEN_RATIO * min(slopes))
