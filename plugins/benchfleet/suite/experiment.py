"""An experiment: a campaign on one lane whose next trials are chosen from the results so far.

Its plan is a grid with a cell for every round, case and side. Few of the cells are ever run, but each follows
from its position alone, so a trial's run still can't ask for anything that the suite doesn't define.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Union

from pydantic import BaseModel, BeforeValidator, Field, PositiveFloat

from benchfleet.schema.outcome import ExperimentKind
from benchfleet.schema.speedups import SPEEDUPS
from benchfleet.suite.base import Config, PositiveCount, Text
from benchfleet.suite.placeholders import as_text

FIELD_PREFIX = "experiment-"
"""Starts the trigger form's fields for experiments. No variable's name has a hyphen, so none can clash."""
DEFAULT_METRICS = ("throughput", "step_time_p50_s", "duration_s")
"""Unless a metric is asked for, an experiment uses the first of these that its baseline has."""
DEFAULT_THRESHOLD_PCT = 2.0
DEFAULT_CONFIDENCE_PCT = 97.0
DEFAULT_MAX_TRIALS = {"ab": 60, "confirm": 60, "bisect": 150, "tune": 150}
DEFAULT_TUNE_BUDGET_S = {"command": 480, "suite": 1800}
"""A suite's trials also prepare their host, and rest."""
LEARNING_ROUNDS, NUDGED_ROUNDS = (-1, -3), (-2, -4)
"""The rounds of each side's learning run, and of the baseline's repeat with nudged weights.

The second of each is for a run whose host failed it.
"""
_TrialBudget = Annotated[int, Field(ge=10, le=1000)]


class Confirm(Config):
    """When to rerun the last good environment against the new one, after a night that looks worse."""

    above_pct: PositiveFloat = DEFAULT_THRESHOLD_PCT
    """A night that is worse by less than this is not looked into."""
    metrics: Annotated[list[Text], Field(min_length=1)] = [*DEFAULT_METRICS, "learning"]
    """A case is rerun for the first of these that looks worse, and again if `learning` has moved."""
    max_cases: PositiveCount = 3
    """The most cases to rerun after one night, the worst first."""
    max_trials: _TrialBudget | None = None
    """The most trials for each rerun, and for each bisection."""
    bisect: bool = False
    """Go on to find the commit that brought a confirmed change."""


ConfirmOption = Annotated[
    Union[Confirm, None],
    BeforeValidator(
        lambda block: ({} if block else None) if isinstance(block, bool) else block,
        json_schema_input_type=Union[Confirm, bool, None],
    ),
]


class ExperimentRequest(Config):
    """The options of `ab`, `bisect` and `tune`, from the trigger form or the command line."""

    vary: Text | None = None
    fail_above_pct: Annotated[float, Field(ge=0, lt=100)] | None = None
    allow_changed: bool | None = None
    bisect_vary: Text | None = None
    resource: Text | None = None
    good: Text | None = None
    bad: Text | None = None
    change: Text | None = None
    confidence_pct: Annotated[float, Field(gt=50, lt=100)] | None = None
    tune: bool = False
    tune_vary: list[Text] = []
    total_steps: PositiveFloat | None = None
    total_tokens: PositiveFloat | None = None
    price_usd_per_hour: PositiveFloat | None = None
    metric: Text | None = None
    where: list[Text] = []
    max_trials: _TrialBudget | None = None
    time_budget_s: Annotated[PositiveFloat, Field(le=1e9)] | None = None
    between: tuple[Text, Text] | None = None
    """For `confirm`: the ids of a stored trial of the last good night, and of one that is worse."""


def form_field(name: str) -> str:
    """Returns the name of the trigger form's field for a field of ExperimentRequest."""
    return FIELD_PREFIX + name.replace("_", "-")


def as_form(**fields: Any) -> dict[str, Any]:
    """Returns those of an ExperimentRequest's fields that are set, as a run's config."""
    return {form_field(name): value for name, value in fields.items() if value is not None}


class Side(BaseModel):
    """One of the variants that an experiment compares."""

    name: str
    """A variable's value, a commit, or a night."""
    title: str = ""
    """A commit's subject."""
    merged: list[str] = []
    """A merge's parents, other than the side before it."""
    variables: dict[str, Any] = {}
    speedups: list[str] = []
    pins: dict[str, Any] = {}
    """What resources stand for on this side, by name, in place of the campaign's pins."""
    environment: dict[str, str | None] = {}
    """For a night that is rebuilt: columns of `results` that its trials must share with that night's."""

    @property
    def short_name(self) -> str:
        """A variable's whole value, or as much of a commit's hash as tells it from the others."""
        return self.name if self.variables else self.name[:12]


class GridCell(NamedTuple):
    """The indexes of a trial's round, case and side."""

    round: int
    """Warm-up rounds count. The rounds of learning runs are negative."""
    case: int
    side: int


class TunePlan(BaseModel):
    """What `tune` may change, and what it knows of the user's whole run.

    It has a side for every combination, which is too many to store. A side's index is a number with a digit
    for each speed-up and variable.
    """

    values: list[tuple[str, list[Any]]] = []
    """Each variable with its values, today's first."""
    total_steps: float | None = None
    total_tokens: float | None = None
    price_usd_per_hour: float | None = None

    @property
    def side_count(self) -> int:
        """The number of combinations of speed-ups and values."""
        return math.prod(len(values) for _, values in self.values) << len(SPEEDUPS)

    def side(self, index: int) -> Side:
        """Returns the side with this index, named by its changes."""
        speedups = [str(name) for bit, name in enumerate(SPEEDUPS) if index >> bit & 1]
        rest, variables = index >> len(SPEEDUPS), dict[str, Any]()
        for name, values in self.values:
            rest, digit = divmod(rest, len(values))
            variables |= {name: values[digit]} if digit else {}
        changes = [*speedups, *(f"{name}={as_text(value)}" for name, value in variables.items())]
        return Side(name=",".join(changes) or "baseline", variables=variables, speedups=speedups)

    def index_of(self, changes: Mapping[str, str | None]) -> int:
        """Returns the index of the side with these values, as text, and these speed-ups, which have None."""
        rest = 0
        for name, values in reversed(self.values):
            texts = [as_text(value) for value in values]
            rest = rest * len(texts) + texts.index(
                value if (value := changes.get(name)) is not None else texts[0]
            )
        return sum(1 << bit for bit, name in enumerate(SPEEDUPS) if name in changes) + (rest << len(SPEEDUPS))


class Experiment(BaseModel):
    """The plan of an A/B test, a confirmation, a bisection or a tuning, as its campaign stores it."""

    kind: ExperimentKind
    varied: str
    """The name of a variable, a repository or a tuned job, or `environment`."""
    sides: list[Side]
    """The baseline comes first. For `tune` it is the only one here, and `side` gives any."""
    tune: TunePlan | None = None
    case_ids: list[str] = []
    """The baseline's cases that take part."""
    pins: dict[str, Any] = {}
    """What resources stand for on every side, by name."""
    metric: str | None = None
    threshold_pct: float = DEFAULT_THRESHOLD_PCT
    confidence_pct: float = DEFAULT_CONFIDENCE_PCT
    max_trials: int
    """The most trials of each case, on all sides together."""
    learning_rounds: int = 0
    """How many rounds of the grid, before the timed ones, are for learning runs."""
    allows_changed: bool = False
    """Whether B is meant to do other work, or to learn something else."""
    between: tuple[str, str] | None = None
    follows: str | None = None
    """The nightly campaign that asked for it. People are then told its answer."""

    @property
    def side_count(self) -> int:
        """The number of sides, with the baseline."""
        return self.tune.side_count if self.tune else len(self.sides)

    def side(self, index: int) -> Side:
        """Returns the side with this index."""
        return self.tune.side(index) if self.tune else self.sides[index]

    @property
    def width(self) -> int:
        """The number of cells in one round."""
        return len(self.case_ids) * self.side_count

    @property
    def side_noun(self) -> str:
        """What each side of a bisection is: a `value` of a variable, or a `commit`."""
        return "value" if self.sides[0].variables else "commit"

    def place(self, position: int) -> GridCell:
        """Returns the cell of the trial at this position in the lane."""
        rest, side = divmod(position, self.side_count)
        number, case = divmod(rest, len(self.case_ids))
        return GridCell(number - self.learning_rounds, case, side)

    def position(self, place: GridCell) -> int:
        """Returns a cell's position in the lane."""
        number = place.round + self.learning_rounds
        return (number * len(self.case_ids) + place.case) * self.side_count + place.side
