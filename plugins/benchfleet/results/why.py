"""`benchfleet why`: the causes of the difference between two trials, ranked."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import IO, NamedTuple, Self

import pandas as pd

from benchfleet.errors import BadInput
from benchfleet.results.decisions import trials_around
from benchfleet.results.filters import Filter
from benchfleet.results.learning import learning_of, repeats_of, why_learning_differs
from benchfleet.results.raw_files import RawFiles
from benchfleet.results.results import Results
from benchfleet.schema.learning import LearningRecord
from benchfleet.schema.measurement import Finding, Measurement, verdict_of
from benchfleet.schema.metrics import judged_metrics, metric_named, own_metric, value_in_summary
from benchfleet.schema.raw_format import GPU_SAMPLES, MEASUREMENT_FILE, PROBE_FILE, TRACE_FILE, decode
from benchfleet.stats.compare.throughput_units import NoCommonUnit, in_one_unit
from benchfleet.store.warehouse.schema import DETAILS, trial_metrics, trials
from benchfleet.trial.figures.step_parts import stalls_s
from benchfleet.trial.probe.folder import Rank, parse_ranks
from benchfleet.trial.probe.inside.steady import steady_state
from benchfleet.trial.probe.inside.steps import Step, mean_per_step
from benchfleet.trial.probe.profile import COMMUNICATION, UNREADABLE, Profile, read_profile

_ENVIRONMENT_COLUMNS = (
    *("host", "nodes", "gpu_name", "gpu_count", "cpu_name", "driver_version", "cuda_version", "kernel"),
    *("python_version", "framework_version", "image_digest", "gpu_power_limit_w", "gpu_clocks_mhz"),
    *("batch_size", "throughput_unit"),
)
_LEAST_ON_GPU = 0.02
"""The share of a step that stands out on a GPU, which takes the same time for the same kernels."""
_LEAST_ON_HOST = 0.15
"""The share that stands out on a host, where two processes of one script can differ by a tenth."""
_LEAST_WAIT, _LEAST_CLOCK_CHANGE = 0.05, 0.1
_TF32_APPLIES_TO = {"tf32_matmul": ("mm", "attention"), "tf32_convolution": ("conv",)}
_LEAST_OTHER_CHANGE = 0.1
_OTHER_METRICS = (
    *("gpu_energy_j", "gpu_energy_per_step_j", "gpu_memory_max_bytes", "gpu_allocated_peak_bytes"),
    *("memory_peak_bytes", "accuracy", "loss"),
)
"""With the job's own metrics, those that are explained if they moved that much and the speed didn't."""
_STEP, _WORK, _JOB = "A steady step", "Training or inference", "The job"
_PER_STEP = ("step_time_p50_s", "step_time_p99_s", "cost_per_step_usd", "cost_per_million_tokens_usd")
_ENERGIES = ("gpu_energy_j", "gpu_energy_net_j", "cpu_energy_j", "dram_energy_j", "system_energy_j")
_TIME_BEHIND = {
    **dict.fromkeys(("throughput", "tokens_per_s", "mfu_pct", *_PER_STEP), _STEP),
    **dict.fromkeys(("gpu_energy_per_step_j", "gpu_energy_per_sample_j", "gpu_energy_per_token_j"), _STEP),
    **dict.fromkeys(("duration_s", "cost_usd", "co2_g", *_ENERGIES), _JOB),
}
"""The time that each of these metrics is in proportion to, or a rate in inverse proportion."""
TIMED_KINDS = ("data", "step", "operator", COMMUNICATION, "gpu_idle", "host", "kernel", "startup", "phase")
"""The kinds of row whose `before` and `after` are in seconds."""
COLUMNS = ("kind", "name", "before", "after", "share_pct")
Row = tuple[str, str, object, object, float | None]


@dataclass
class TrialEvidence:
    """A trial that `why` explains, with what its raw files still say of its steps."""

    trial: Measurement
    rank: Rank | None = None
    """The probe's log of the first rank, which is the one that is profiled."""
    steady: Sequence[Step] = field(default_factory=list)
    profile: Profile | None = None
    clock_mhz: float | None = None
    """The slowest GPU's mean clock in the steady steps. The whole trial's would mostly reflect start-up."""
    why_no_files: str | None = None
    changed_metric: str | None = None
    """The metric of the change that this trial was chosen to show."""
    repeats: Sequence[LearningRecord] = ()
    """The learning of other trials of its case, which shows the noise."""

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        """Reads the trial that `benchfleet measure` left in a folder."""
        if not (path := folder / MEASUREMENT_FILE).is_file():
            raise BadInput(f"{folder} has no {MEASUREMENT_FILE}; give the --out of `benchfleet measure`")
        return cls._read(decode(path.read_bytes(), str(path)), lambda name: (folder / name).open("rb"))

    @classmethod
    def in_warehouse(cls, results: Results, trial_id: str) -> Self:
        """Reads a stored trial. If the store lacks its files, it has only its row of `results`."""
        with results.warehouse.reading() as connection:
            row = connection.execute(trials.select().where(trials.c.trial_id == trial_id)).first()
            findings, own_metrics = (
                connection.execute(table.select().where(table.c.trial_id == trial_id)).all()
                for table in (DETAILS["findings"], trial_metrics)
            )
        if row is None:
            raise BadInput(f"{trial_id!r} is neither a trial in the warehouse nor a folder")
        raw = RawFiles.of(results.store, row)
        try:
            trial = raw.measurement()
        except FileNotFoundError:
            trial = Measurement.model_construct(**row._asdict())
            trial.metrics = {each.name: each.value for each in own_metrics if each.is_own}
        # The raw file has only the host's findings, and not those of the expectations.
        trial.findings = [Finding(**each._asdict()) for each in findings]
        side = replace(cls._read(trial, raw.open), why_no_files=raw.why_missing(row.raw_uri))
        trial.learning_record = learning_of(raw)
        return replace(side, repeats=repeats_of(results, row) if trial.learning_record else ())

    @classmethod
    def _read(cls, trial: Measurement, opened: Callable[[str], AbstractContextManager[IO[bytes]]]) -> Self:
        side = cls(trial)
        with suppress(*UNREADABLE):
            with opened(PROBE_FILE) as file:
                side.rank = rank = parse_ranks(line.decode() for line in file)[0]
            side.steady = steady_state(rank.timed).steps if trial.step_time_p50_s else []
            if rank.profiled_steps:
                with opened(TRACE_FILE) as trace:
                    side.profile = rank.profile = read_profile(trace, rank.profiled_steps)
        with suppress(*UNREADABLE), opened(GPU_SAMPLES) as file:
            side.clock_mhz = side._steady_clock_mhz(pd.read_parquet(file))
        return side

    def _steady_clock_mhz(self, samples: pd.DataFrame) -> float | None:
        if not (self.rank and self.steady and self.trial.first_step_s):
            return None
        started_s = self.rank.timed[0].ended_s - self.trial.first_step_s
        first_s, last_s = (self.steady[n].ended_s - started_s for n in (0, -1))
        is_steady = samples["t_s"].between(first_s, last_s)
        clocks_mhz = samples[is_steady].groupby("gpu_index")["clock_mhz"].mean().dropna()
        return min(clocks_mhz.tolist(), default=None)

    @property
    def step_s(self) -> float | None:
        """The mean time of a steady step, or without the probe's log the stored median."""
        return (
            mean_per_step(self.steady, lambda step: step.time_s)
            if self.steady
            else self.trial.step_time_p50_s
        )

    @property
    def work_s(self) -> float:
        """The length of the train and inference phases, or 0 if the job marks none."""
        return sum(phase.duration_s for phase in self.trial.phases if phase.phase in ("train", "inference"))

    @property
    def wait_s(self) -> float:
        """The time that a step waits for data."""
        return (self.trial.data_wait_pct or 0) / 100 * (self.step_s or 0)

    @property
    def stalls_s(self) -> float:
        """The time that a minority of slow steps adds to the mean step, apart from waiting for data."""
        return stalls_s(self.steady) if self.steady else 0

    @property
    def command(self) -> list[str]:
        """The job's command, without the trial's own id, which is in the paths of its folder."""
        return [
            word.replace(self.trial.trial_id, "TRIAL") for word in self.trial.environment.get("command", ())
        ]

    @property
    def finding_codes(self) -> set[str]:
        """The codes of the findings that made the trial suspect or rejected."""
        return {finding.code for finding in self.trial.findings if finding.verdict != "trusted"}

    @property
    def environment(self) -> dict[str, object]:
        """The recorded hardware, software, parameters and settings, by name."""
        trial, recorded = self.trial, {}
        for name in _ENVIRONMENT_COLUMNS:
            recorded[name] = getattr(trial, name)
        for name in ("parameters", "commits", "tuning"):
            recorded |= {
                f"{name}.{key}": value for key, value in json.loads(getattr(trial, name) or "{}").items()
            }
        for venv, listed in trial.environment.get("packages", {}).items():
            recorded |= {f"{venv}.{package}": version for package, version in listed.items()}
        if self.rank:
            recorded |= self.rank.settings | {"loader_workers": self.rank.loader and self.rank.loader.workers}
        return recorded


@dataclass(frozen=True)
class Explanation:
    """The answer of `why`: a sentence, the ranked rows, and what could not be looked at."""

    summary: str
    rows: list[Row]
    """Causes with their shares of the difference, the largest first. Then leads, which have no share."""
    missing: list[str]
    """Why a trial's figures are in doubt, and then what evidence it lacks."""


class _Cause(NamedTuple):
    """Something that differs between the two trials."""

    kind: str
    name: str
    before: object
    after: object
    cost_s: float | None = None
    """How much longer it made the second trial. None for a lead whose cost isn't known."""


class _Change(NamedTuple):
    """A quantity's values in the two trials."""

    name: str
    before: float
    after: float
    unit: str | None = "s"

    @property
    def log_ratio(self) -> float:
        """The logarithm of their ratio, which is infinite if they differ and one is not above 0."""
        if min(self.before, self.after) > 0:
            return math.log(self.after / self.before)
        return 0 if self.before == self.after else math.inf

    def in_words(self, verb: str) -> str:
        """Returns a sentence with both values."""
        before, after = (f"{value:.4g} {self.unit or ''}".strip() for value in (self.before, self.after))
        move = f" ({self.after / self.before - 1:+.1%})" if self.before > 0 else ""
        return f"{self.name} {verb} {before}, and then {after}{move}."


def sides_of_change(results: Results, change_id: str, among: Filter) -> tuple[TrialEvidence, TrialEvidence]:
    """Returns a trial from before a change, and one from after it."""
    change, trial_ids = trials_around(results.select(among), change_id)
    before, after = (TrialEvidence.in_warehouse(results, trial_id) for trial_id in trial_ids)
    return before, replace(after, changed_metric=change.metric)


def explain(a: TrialEvidence, b: TrialEvidence, metric: str | None = None) -> Explanation:
    """Returns the causes of a metric's change from trial `a` to trial `b`, ranked by their shares.

    Without a metric, it explains the one that changed. That is the whole job's duration, or a steady step's
    time if the probe stopped either trial, unless the throughput moved more or only something else moved.
    """
    judged_metrics(filter(None, [metric]), {*a.trial.metrics, *b.trial.metrics})  # Refuses an unknown name.
    missing = [*doubts(a, b), *missing_evidence(a, b)]
    is_stopped = a.trial.stopped_when_measured or b.trial.stopped_when_measured
    usual = _STEP if a.step_s and b.step_s and (is_stopped or not b.trial.steps) else _JOB
    asked = _change_in(a, b, name) if (name := metric or b.changed_metric) else None
    if isinstance(asked, str):
        if metric:
            raise BadInput(f"metric: {asked}")
        missing.insert(0, f"These trials don't show the change: {asked}.")
    change = asked if isinstance(asked, _Change) else _changed_metric(a, b, _time_causes(a, b, usual)[0])
    time, causes = _time_causes(a, b, _TIME_BEHIND.get(change.name) if change else usual)
    if change and change.name == "duration_s":  # It is the job's time itself.
        change = None
    if not (explained := change or time):
        raise BadInput("one of the trials has no duration and no step time; choose trials that ran")
    sentences = [each.in_words(verb) for each, verb in ((change, "was"), (time, "took")) if each]
    ranked = sorted(_shares_pct(a, b, change, time, causes), key=lambda pair: -round(pair[1], 6))
    if abs(explained.log_ratio) < math.log1p(_LEAST_ON_GPU):
        ranked, verdict = [], "Nothing stands out."
    elif not ranked or ranked[0][1] <= 0:
        ranked, verdict = [], _why_unexplained(change, has_steps=bool(a.step_s and b.step_s))
    else:
        verdict = ""
    leads = list(_leads(a, b, besides={cause.name for cause, _ in ranked}))
    if reason := why_learning_differs(a.trial, a.repeats, b.trial):
        leads.insert(0, _Cause("learning", reason, a.trial.learning, b.trial.learning))
        verdict = f"Their learning differs. {verdict.replace('Nothing stands', 'Nothing else stands')}"
    if ranked and a.profile and b.profile and a.step_s and b.step_s:
        leads += _kernel_leads(a.profile, b.profile, min(a.step_s, b.step_s))
    rows: list[Row] = [(*cause[:4], round(share_pct, 1)) for cause, share_pct in ranked]
    summary = " ".join([*sentences, verdict]).strip()
    return Explanation(summary, rows + [(*lead[:4], None) for lead in leads], missing)


def _change_in(a: TrialEvidence, b: TrialEvidence, name: str) -> _Change | str:
    """Returns a metric's values in the two trials, or else why they can't be compared."""
    metric = metric_named(name)
    columns = [vars(side.trial) for side in (a, b)]
    before, after = (value_in_summary(of_trial, metric.name) for of_trial in columns)
    if before is None or after is None:
        return f"{(a if before is None else b).trial.trial_id} has no {metric.name}"
    if metric.name != "throughput":
        return _Change(metric.name, before, after, metric.unit)
    try:
        rates = in_one_unit(columns)
    except NoCommonUnit as error:
        return str(error)
    return _Change(metric.name, rates.values[0], rates.values[1], rates.unit)


def _changed_metric(a: TrialEvidence, b: TrialEvidence, time: _Change | None) -> _Change | None:
    """Returns the change of the metric to explain in place of this time, if there is one."""
    time_move, least = abs(time.log_ratio) if time else 0, math.log1p(_LEAST_ON_GPU)
    rate = _change_in(a, b, "throughput")
    if isinstance(rate, _Change) and abs(rate.log_ratio) >= time_move + least:
        return rate
    names = (*_OTHER_METRICS, *(own_metric(name).name for name in b.trial.metrics))
    changes = (change for name in names if isinstance(change := _change_in(a, b, name), _Change))
    moved = [change for change in changes if abs(change.log_ratio) >= math.log1p(_LEAST_OTHER_CHANGE)]
    return max(moved, key=lambda change: abs(change.log_ratio)) if moved and time_move < least else None


def _time_causes(a: TrialEvidence, b: TrialEvidence, what: str | None) -> tuple[_Change | None, list[_Cause]]:
    """Returns the time of `_STEP` or `_JOB`, if both trials have it, and the causes of its change.

    Where steps weren't timed, the phases that hold them stand in for a step.
    """
    step_s = (a.step_s, b.step_s) if a.step_s and b.step_s else None
    causes = list(_step_causes(a, b, step_s)) if step_s else []
    if what == _STEP and step_s:
        return _Change(_STEP, *step_s), causes
    if what == _STEP and a.work_s and b.work_s:
        moved = abs(b.work_s - a.work_s) >= _LEAST_ON_GPU * min(a.work_s, b.work_s)
        return _Change(_WORK, a.work_s, b.work_s), [
            _timed("phase", _WORK.lower(), a.work_s, b.work_s)
        ] * moved
    if what == _JOB and (before_s := a.trial.duration_s) and (after_s := b.trial.duration_s):
        causes = [cause._replace(cost_s=(cause.cost_s or 0) * (b.trial.steps or 0)) for cause in causes]
        return _Change(_JOB, before_s, after_s), [*causes, *_run_causes(a, b, min(before_s, after_s))]
    return None, []


def _shares_pct(
    a: TrialEvidence, b: TrialEvidence, change: _Change | None, time: _Change | None, causes: Sequence[_Cause]
) -> Iterator[tuple[_Cause, float]]:
    """Yields each cause with its share of the metric's change, or without one of the time's.

    A metric is a product, as of work and the inverse of time, so it divides by logarithms among its factors.
    """
    if change and not (change.log_ratio and math.isfinite(change.log_ratio)):
        return
    if time and abs(time.log_ratio) >= math.log1p(_LEAST_ON_GPU):
        sign = metric_named(change.name).worse_sign if change else 1
        time_pct = 100 * sign * time.log_ratio / (change or time).log_ratio
        yield from ((c, time_pct * (c.cost_s or 0) / (time.after - time.before)) for c in causes)
    if change and (factor := _other_factor(change, time)):
        before, after = (getattr(side.trial, factor) for side in (a, b))
        if before and after and abs(after / before - 1) >= _LEAST_ON_GPU:
            cause = _Cause("power" if factor == "gpu_power_mean_w" else "work", factor, before, after)
            yield cause, 100 * math.log(after / before) / change.log_ratio


def _other_factor(change: _Change, time: _Change | None) -> str | None:
    """Returns the column that a metric is in proportion to besides its time, if there is one."""
    if change.name != "throughput":
        factors = {"tokens_per_s": "tokens_per_step", "mfu_pct": "flops_per_step"}
        return (factors | {"gpu_energy_j": "gpu_power_mean_w"}).get(change.name)
    if (unit := (change.unit or "").lower()).startswith(("step", "it/")):
        return None
    if unit.startswith("tok"):
        return "tokens_per_step"
    return "samples" if time and time.name == _WORK else "samples_per_step"


def _why_unexplained(change: _Change | None, has_steps: bool) -> str:
    """Returns the sentence for a clear change that no cause accounts for."""
    if change and change.name not in _TIME_BEHIND:
        return "That doesn't follow from a time, so there are only leads."
    if not has_steps:
        return "Too little was timed to say why."
    return "Nothing that was timed accounts for that." if change else "Nothing stands out."


def _run_causes(a: TrialEvidence, b: TrialEvidence, duration_s: float) -> Iterator[_Cause]:
    """Yields the causes outside the steady steps: start-up, phases, and the number of steps."""
    before, after = _parts_s(a, b), _parts_s(b, a)
    for kind, name in dict.fromkeys((*before, *after)):
        before_s, after_s = before.get((kind, name), 0), after.get((kind, name), 0)
        if abs(after_s - before_s) >= _LEAST_ON_HOST * duration_s:
            yield _Cause(kind, name, before_s, after_s, after_s - before_s)
    if a.step_s and a.trial.steps and b.trial.steps and a.trial.steps != b.trial.steps:
        yield _Cause(
            "work", "steps", a.trial.steps, b.trial.steps, (b.trial.steps - a.trial.steps) * a.step_s
        )


def _parts_s(side: TrialEvidence, other: TrialEvidence) -> dict[tuple[str, str], float]:
    """Returns the times of a run's parts by kind and name, divided in a way that `other` allows too."""
    trial, parts_s = side.trial, dict[tuple[str, str], float]()
    if trial.first_step_s and trial.steps and side.step_s and other.trial.first_step_s and other.step_s:
        rest_s = (trial.duration_s or 0) - trial.first_step_s - (trial.steps - 1) * side.step_s
        parts_s["startup", "until the first step"] = trial.first_step_s
        parts_s["phase", "warm-up, evaluation, pauses and exit"] = rest_s
    elif trial.phases and other.trial.phases:
        for phase in trial.phases:
            key = ("startup" if phase.phase in ("setup", "warmup") else "phase", phase.phase)
            parts_s[key] = parts_s.get(key, 0) + phase.duration_s
    return parts_s


def _step_causes(a: TrialEvidence, b: TrialEvidence, step_s: tuple[float, float]) -> Iterator[_Cause]:
    """Yields the causes within a steady step that stand out from the noise. Their costs are per step."""
    shorter_s = min(step_s)
    if abs(b.wait_s - a.wait_s) >= _LEAST_WAIT * shorter_s:
        yield _timed("data", "waiting for data", a.wait_s, b.wait_s)
    if abs(b.stalls_s - a.stalls_s) >= _LEAST_WAIT * shorter_s:
        yield _timed("step", "a few slow steps", a.stalls_s, b.stalls_s)
    rest_s = [step_s[0] - a.wait_s - a.stalls_s, step_s[1] - b.wait_s - b.stalls_s]
    kind, name, least = "step", "the step, without waiting for data", _LEAST_ON_HOST
    if a.profile and b.profile and a.profile.is_on_gpu == b.profile.is_on_gpu:
        causes = list(_operator_causes(a.profile, b.profile))
        least_s = shorter_s * (_LEAST_ON_GPU if a.profile.is_on_gpu else _LEAST_ON_HOST)
        if a.profile.is_on_gpu:
            causes = [*_setting_causes(a, b, a.profile, b.profile), *causes]
            kind, name = "gpu_idle", "the GPU waits for its host"
            if waits := _more_waits(a.profile, b.profile):
                name, least = f"the GPU idles after {waits}", _LEAST_ON_GPU
        else:
            kind, name = "host", "outside PyTorch's operators"
        yield from (cause for cause in causes if abs(cause.cost_s or 0) >= least_s)
        # Profiling slows the host, so its share comes from the steps that were timed.
        rest_s = [max(rest_s[0] - a.profile.busy_s, 0), max(rest_s[1] - b.profile.busy_s, 0)]
    if abs(rest_s[1] - rest_s[0]) >= least * shorter_s:
        yield _timed(kind, name, *rest_s)


def _operator_causes(a: Profile, b: Profile) -> Iterator[_Cause]:
    names = sorted({*a.operators_s, *b.operators_s})
    # One way of computing in place of another changes many operators, and is one cause.
    gone, new = (
        {name: time_s for name, time_s in one.operators_s.items() if name not in other.operators_s}
        for one, other in ((a, b), (b, a))
    )
    if sum(gone.values()) >= _LEAST_ON_GPU * a.busy_s and sum(new.values()) >= _LEAST_ON_GPU * b.busy_s:
        swapped = {n for n in names if n in gone or n in new or a.calls.get(n) != b.calls.get(n)} - {
            COMMUNICATION
        }
        names = [name for name in names if name not in swapped]
        yield _timed(
            "operator",
            f"{', '.join(_largest(new, 2))} in place of {', '.join(_largest(gone, 2))}",
            *(sum(side.operators_s.get(name, 0) for name in swapped) for side in (a, b)),
        )
    for name in names:
        kind = COMMUNICATION if name == COMMUNICATION else "operator"
        yield _timed(kind, name, a.operators_s.get(name, 0), b.operators_s.get(name, 0))


def _setting_causes(a: TrialEvidence, b: TrialEvidence, of_a: Profile, of_b: Profile) -> Iterator[_Cause]:
    """Yields the settings that make many operators slower at once. The operators keep their own rows."""
    before, after = a.environment, b.environment
    for setting, signs in _TF32_APPLIES_TO.items():
        if before.get(setting) != after.get(setting):
            before_s, after_s = (
                sum(
                    s
                    for name, s in side.operators_s.items()
                    if any(sign in name for sign in signs) and name != COMMUNICATION
                )
                for side in (of_a, of_b)
            )
            yield _Cause("environment", setting, before.get(setting), after.get(setting), after_s - before_s)
    if a.clock_mhz and b.clock_mhz and abs(ratio := a.clock_mhz / b.clock_mhz - 1) >= _LEAST_CLOCK_CHANGE:
        # At most what the kernels really lost: those that wait for memory don't follow the clock.
        cost_s = min(of_a.busy_s * ratio, of_b.busy_s - of_a.busy_s, key=abs)
        if cost_s * ratio > 0:
            yield _Cause("clocks", "GPU clock (MHz)", a.clock_mhz, b.clock_mhz, cost_s)


def _more_waits(a: Profile, b: Profile) -> str | None:
    """Returns in words the operator whose count of waits for the GPU moved most, if any moved."""
    counts = {
        n: (a.synchronisations.get(n, 0), b.synchronisations.get(n, 0))
        for n in {*a.synchronisations, *b.synchronisations}
    }
    moves = {name: abs(after - before) for name, (before, after) in counts.items()}
    for name in _largest(moves, 1):
        if moves[name] >= 1:
            shown = ".item()" if name == "aten::_local_scalar_dense" else name
            before, after = counts[name]
            return f"{shown}, which waits for it {before:.3g} and then {after:.3g} times a step"
    return None


def _kernel_leads(a: Profile, b: Profile, step_s: float) -> list[_Cause]:
    """Returns the kernels that moved most. They have no cost, since it is in their operators' rows."""
    times_s = {n: (a.kernels_s.get(n, 0), b.kernels_s.get(n, 0)) for n in {*a.kernels_s, *b.kernels_s}}
    moves_s = {name: abs(after_s - before_s) for name, (before_s, after_s) in times_s.items()}
    moved = [name for name in _largest(moves_s, 5) if moves_s[name] >= _LEAST_ON_GPU * step_s]
    return [_Cause("kernel", name[:100], *times_s[name]) for name in moved]


def _leads(a: TrialEvidence, b: TrialEvidence, besides: set[str]) -> Iterator[_Cause]:
    """Yields the differences whose cost is unknown, apart from those named in `besides`."""
    if a.trial.gpu_throttled_s or b.trial.gpu_throttled_s:
        yield _Cause("clocks", "gpu_throttled_s", a.trial.gpu_throttled_s, b.trial.gpu_throttled_s)
    for name in ("samples_per_step", "tokens_per_step", "flops_per_step"):
        first, second = getattr(a.trial, name), getattr(b.trial, name)
        if name not in besides and first and second and abs(second / first - 1) >= _LEAST_ON_GPU:
            yield _Cause("work", name, first, second)
    finding_codes = [", ".join(sorted(side.finding_codes)) or None for side in (a, b)]
    if finding_codes[0] != finding_codes[1]:
        yield _Cause("environment", "findings", finding_codes[0], finding_codes[1])
    if a.command and b.command and a.command != b.command:
        yield _Cause("environment", "command", _words_beyond(a, b), _words_beyond(b, a))
    before, after = a.environment, b.environment
    for name in dict.fromkeys((*before, *after)):
        is_recorded = (a.rank is None) == (b.rank is None) or (name in before and name in after)
        if is_recorded and name not in besides and before.get(name) != after.get(name):
            yield _Cause("environment", name, before.get(name), after.get(name))


def _timed(kind: str, name: str, before_s: float, after_s: float) -> _Cause:
    return _Cause(kind, name, before_s, after_s, after_s - before_s)


def _largest(values: Mapping[str, float], count: int) -> list[str]:
    return sorted(values, key=lambda name: (-values[name], name))[:count]


def _words_beyond(side: TrialEvidence, other: TrialEvidence) -> str | None:
    runs = SequenceMatcher(None, side.command, other.command).get_opcodes()
    return " ".join(word for how, i, j, _, _ in runs if how != "equal" for word in side.command[i:j]) or None


def doubts(*sides: TrialEvidence) -> Iterator[str]:
    """Yields why each trial's figures can't be trusted, which may itself be the cause of a difference."""
    for trial in (side.trial for side in sides):
        if trial.status not in ("succeeded", None):
            yield f"{trial.trial_id} ended as {trial.status}, so its times are of only a part of its job."
        elif (verdict := verdict_of(trial.findings)) != "trusted":
            found = (f"{f.code}: {f.evidence.rstrip('.')}" for f in trial.findings if f.verdict != "trusted")
            yield f"{trial.trial_id} is {verdict} ({'; '.join(found)}), so its figures may mislead."


def missing_evidence(*sides: TrialEvidence) -> Iterator[str]:
    """Yields what each trial lacks of timed steps and a profile, and how to get it."""
    for side in sides:
        trial = side.trial
        if side.why_no_files:
            yield side.why_no_files
        elif not side.steady:
            yield (
                f"{trial.trial_id} has no timed steps, so data and operators can't be told apart. "
                "Give its job `probe: {stop_after_steps: 30}`, or use `measure --stop-after-steps 30`."
            )
        elif not side.profile and not trial.stopped_when_measured:
            yield (
                f"{trial.trial_id} has no profile, so operators can't be told from idle time. "
                "One is taken when `stop_after_steps` or `stop_within_pct` ends the job."
            )
        elif not side.profile:
            why = side.rank and side.rank.unknown.get("profile")
            yield f"{trial.trial_id} has no profile. {why or 'Its trace is gone, or was too large to keep.'}"
