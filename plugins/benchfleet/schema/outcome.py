"""How a campaign went and what an experiment found: the format of `outcome.json`."""

from __future__ import annotations

from typing import Any, Literal, get_args

from pydantic import AwareDatetime, BaseModel

from benchfleet.schema.learning import LearningRecord

ExperimentKind = Literal["ab", "confirm", "bisect", "tune"]
Conclusion = Literal[
    "passed",
    "worse",
    "crashes",
    "changed",
    "confirmed",
    "not_in_code",
    "found",
    "two_steps",
    "no_step",
    "recommended",
    "no_gain",
    "undecided",
]
TuneOutcome = Literal[
    "recommended", "passed over", "unconfirmed", "no gain", "other work", "rejected", "failed"
]
JobFault = Literal["crashes", "hangs", "runs out of memory", "diverges", "doesn't build", "doesn't start"]
"""How a trial fails through its job's own doing, in the words that an answer says of its side."""
OtherFault = Literal["meets a fault of its host", "can't be fetched", "doesn't exist", "was stopped"]
"""How a trial fails without saying anything about its job."""


class Reading(BaseModel):
    """What an experiment needs to know of one trial that has ended."""

    position: int
    fault: JobFault | OtherFault | None = None
    started_at: AwareDatetime | None = None
    ran_s: float | None = None
    """For how long its job ran, however that ended."""
    values: dict[str, float] = {}
    unit: str | None = None
    """Of the throughput."""
    rate: dict[str, Any] = {}
    """The columns of `results` from which the throughput follows in another unit."""
    why_unusable: str | None = None
    nodes: str | None = None
    gpus: str | None = None
    work: dict[str, float] = {}
    """Those of the samples, tokens and FLOPs a step that were measured, by their columns' names."""
    learning: LearningRecord | None = None
    loss_curve: dict[int, float] = {}
    has_diverged: bool = False
    """Whether its last loss was not finite, even if its job `may_diverge`."""
    available_speedups: list[str] = []
    suggested_speedups: list[str] = []
    """Those of the available ones that address a large part of its step."""
    is_profiled: bool = False
    """Whether its suggestions come from a profile, and not only from its waits for data."""
    gpu_idle_pct: float = 0
    """The share of its step in which the GPU waits for its host, going by a profile."""
    epoch_start_s: float = 0
    """A step's share of the time that starting an epoch takes, which rates leave out."""

    @property
    def job_failed(self) -> bool:
        """Whether it failed through its job's own doing."""
        return self.fault in get_args(JobFault)

    @property
    def was_prevented(self) -> bool:
        """Whether it failed without saying anything about its job."""
        return self.fault in get_args(OtherFault)


class ExperimentRecord(BaseModel, use_attribute_docstrings=True):
    """A row of `experiments`: what an A/B, a confirmation, a bisection or a tuning found."""

    campaign_id: str
    """As in `results` and `campaigns`."""
    kind: ExperimentKind
    """`ab`, `confirm`, `bisect` or `tune`."""
    suite: str
    """The suite's name."""
    host: str
    """The one that ran it."""
    varied: str
    """The variable or the repository, or `environment`. For `tune`, the job."""
    baseline: str
    """Side A, the good commit or value, or the last good night's campaign."""
    value: str
    """Side B, the bad commit or value, the worse night's campaign, or the recommended changes."""
    outcome: Conclusion
    """An answer of [ab](ab.md#answers), [bisect](bisect.md#answers) or [tune](tune.md#answers)."""
    summary: str
    """The answer in words."""
    trials: int
    """How many ran."""
    threshold_pct: float | None = None
    """NULL for `bisect`."""
    follows: str | None = None
    """The nightly campaign that asked for it, or NULL."""


class Answer(ExperimentRecord):
    """An experiment's answer with its table."""

    rows: list[dict[str, Any]] = []
    """Those that the command prints."""
    remedy: Literal["resume", "more_trials"] | None = None
    """What may decide an undecided experiment: resuming it as it is, or with a larger budget of trials."""

    allows_changed: bool = False
    """Whether B was meant to do other work, or to learn something else."""

    @property
    def is_success(self) -> bool:
        """Whether the command that asked exits with 0."""
        is_allowed = self.outcome == "changed" and self.allows_changed
        return is_allowed or self.outcome in ("passed", "found", "two_steps", "recommended", "no_gain")


class AbRow(BaseModel, use_attribute_docstrings=True):
    """A row of `ab_results`: one case and metric of an A/B or a confirmation."""

    job: str
    """The job's name."""
    parameters: str
    """JSON: those that both sides share."""
    metric: str
    """What was compared."""
    outcome: str
    """`worse`, `changed`, `better`, `no clear difference`, or `not enough data`, which doesn't pass."""
    ratio: float | None
    """The median of B over A among the pairs."""
    ratio_low: float | None
    """The ratio is above this with 95% confidence."""
    ratio_high: float | None
    """And below this."""
    p_value: float | None
    """Of the claim that B is no worse than the threshold."""
    trials: int
    """On each side, in usable pairs."""
    reason: str | None
    """The outcome in words."""
    learning: str | None = None
    """Whether B learns as A does: `identical`, `within noise`, `differs` or `unjudged`."""
    learning_reason: str | None = None
    """The evidence for `learning`, or why it could not be judged."""
    work_difference: str | None = None
    """How B's work in a step differs from A's, or NULL if no difference was seen."""


class BisectRow(BaseModel, use_attribute_docstrings=True):
    """A row of `bisect_results`: one commit, or one value of a variable, in a bisection."""

    commit: str | None = None
    """Each commit on the line from the good end to the bad. NULL where a variable was bisected."""
    probability: float | None
    """That it brought a step. NULL if the ends could not be measured."""
    trials: int
    """How many ran at this commit or value, failed ones too."""
    value: str | None = None
    """Each value of the variable. NULL where commits were bisected."""


class TuneRow(BaseModel, use_attribute_docstrings=True):
    """A row of `tune_results`: one setting that `tune` tried."""

    changes: str
    """Its speed-ups and each `NAME=VALUE`, joined by commas."""
    ratio: float | None
    """Its gain over the job as it is. Above 1 is better, for every metric. NULL if it was not measured."""
    ratio_low: float | None
    """The gain is above this with 95% confidence. NULL unless fresh pairs confirmed it."""
    ratio_high: float | None
    """And below this."""
    learning: str | None
    """`identical`, `within noise`, `differs` or `unjudged`. NULL if it was not checked."""
    outcome: TuneOutcome
    """`recommended`, for at most one row, or [why not](tune.md#answers)."""
    reason: str
    """The outcome in words."""


class Stop(BaseModel, use_attribute_docstrings=True):
    """A row of `stops`: why a case that repeats until it is precise got no more trials on a host."""

    case_id: str
    """A case that was repeated until precise."""
    host: str
    """Each host decides for itself."""
    repetitions: int
    """How many had finished when it was decided."""
    reason: str
    """Why there were no more."""


class HostProgress(BaseModel):
    """How far the dispatch to one lane has got. Positions count trials in the lane's order."""

    next_position: int = 0
    waiting_for: list[int] = []
    loaded_up_to: int = 0
    loaded_at: AwareDatetime | None = None
    values: dict[str, list[float | None]] = {}
    """For cases that repeat until precise: each finished trial's metric, or None if it is not usable."""
    stops: dict[str, Stop] = {}
    last_repetition: dict[str, int] = {}
    """For stopped cases: later repetitions were never meant to run."""
    ended_early: str | None = None
    cancelled: bool = False
    """Whether someone cancelled the campaign."""
    reruns: dict[int, int] = {}
    """By position: how often a scheduler has taken the trial's nodes away."""
    readings: list[Reading] = []
    """For an experiment: its trials that have ended, in their order."""
    validated: int = 0
    """How many of those the expectations have judged."""

    @property
    def chosen(self) -> list[int]:
        """The positions that an experiment has queued."""
        return [*(reading.position for reading in self.readings), *self.waiting_for]


class CampaignRecord(BaseModel, use_attribute_docstrings=True):
    """A row of `campaigns`: one run of a suite."""

    campaign_id: str
    """As in `results`."""
    suite: str
    """The suite's name."""
    started_at: AwareDatetime
    """UTC."""
    finished_at: AwareDatetime | None = None
    """NULL while it runs."""
    started_by: str
    """`scheduled`, `manual`, or another of Airflow's run types."""
    seed: int
    """Of the order of trials."""
    note: str | None = None
    """From the trigger form."""
    planned_trials: int
    """Less those that a precise case didn't need."""
    usable_trials: int | None = None
    """Those that succeeded and are `trusted`, and so can join means."""
    problem: str | None = None
    """Why the campaign failed, or NULL."""
    unfinished: str | None = None
    """How many of its trials were cancelled and why, or NULL."""
    experiment: ExperimentKind | None = None
    """The experiment's `kind` for a campaign that is no night, or NULL. `experiments` has its answer."""
    cancelled: bool | None = None
    """Whether someone cancelled its last run. NULL while it runs, and for campaigns of earlier versions."""


class Outcome(CampaignRecord):
    """A campaign's `outcome.json`: its row, its stops and an experiment's answer."""

    stops: list[Stop] = []
    answer: Answer | None = None
