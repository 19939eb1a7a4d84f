"""An experiment: a campaign on one lane whose next trials are chosen from the results so far.

Its plan is a grid with a place for every round, case and side. Few of the places are ever run, but each
follows from its position alone, so a trial's run still can't ask for anything that the suite doesn't define.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Union

from pydantic import BaseModel, BeforeValidator, Field, PositiveFloat

from benchfleet.errors import BadInput
from benchfleet.schema.outcome import ExperimentKind
from benchfleet.suite.base import Config, PositiveCount, Text
from benchfleet.suite.placeholders import names_in

if TYPE_CHECKING:
    from benchfleet.suite.case import Case

FIELD_PREFIX = "experiment-"
"""Of the trigger form's fields. A variable's name has no hyphen, so none can be taken for one of these."""
DEFAULT_METRICS = ("throughput", "step_time_p50_s", "duration_s")
"""Unless one is asked for, the first that the baseline has."""
DEFAULT_THRESHOLD_PCT = 2.0
DEFAULT_CONFIDENCE_PCT = 97.0
DEFAULT_MAX_TRIALS = {"ab": 60, "confirm": 60, "bisect": 150}
TrialBudget = Annotated[int, Field(ge=10, le=1000)]


class Confirm(Config):
    """After a night that looks worse, run the last good environment against the new one."""

    above_pct: PositiveFloat = DEFAULT_THRESHOLD_PCT
    """A night that is worse by less than this is not looked into."""
    metrics: Annotated[list[Text], Field(min_length=1)] = list(DEFAULT_METRICS)
    """A case is rerun for the first of these that looks worse."""
    max_cases: PositiveCount = 3
    """The most to rerun after one night, the worst first."""
    max_trials: TrialBudget | None = None
    """For each rerun, and for each bisection."""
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
    """What the trigger form or the command line asks. The fields are those of `ab` and `bisect`."""

    vary: Text | None = None
    fail_above_pct: Annotated[float, Field(ge=0, lt=100)] | None = None
    resource: Text | None = None
    good: Text | None = None
    bad: Text | None = None
    change: Text | None = None
    confidence_pct: Annotated[float, Field(gt=50, lt=100)] | None = None
    metric: Text | None = None
    where: list[Text] = []
    max_trials: TrialBudget | None = None
    time_budget_s: Annotated[PositiveFloat, Field(le=1e9)] | None = None
    between: tuple[Text, Text] | None = None
    """How a nightly asks: the ids of a stored trial of the last good night, and of one that is worse."""


def form_field(name: str) -> str:
    return FIELD_PREFIX + name.replace("_", "-")


def as_form(**fields: Any) -> dict[str, Any]:
    return {form_field(name): value for name, value in fields.items() if value is not None}


class Side(BaseModel):
    name: str
    """A variable's value, a commit, or a night."""
    title: str = ""
    """A commit's subject."""
    variables: dict[str, Any] = {}
    pins: dict[str, Any] = {}
    """By resource, in place of the campaign's."""
    environment: dict[str, str | None] = {}
    """For a night that is rebuilt: columns of `results` that its trials must share with that night's."""


class GridCell(NamedTuple):
    round: int
    """Warm-up rounds count."""
    case: int
    side: int


class Experiment(BaseModel):
    kind: ExperimentKind
    varied: str
    """The name of a variable or of a repository, or `environment`."""
    sides: list[Side]
    """The baseline comes first."""
    case_ids: list[str] = []
    """The baseline's cases that take part."""
    pins: dict[str, Any] = {}
    """By resource, for every side."""
    metric: str | None = None
    threshold_pct: float = DEFAULT_THRESHOLD_PCT
    confidence_pct: float = DEFAULT_CONFIDENCE_PCT
    max_trials: int
    """For each case, on all sides together."""
    between: tuple[str, str] | None = None
    follows: str | None = None
    """The nightly campaign that asked for it. People are then told its answer."""

    @property
    def width(self) -> int:
        return len(self.case_ids) * len(self.sides)

    def sides_of_cases(self, expand: Callable[[Mapping[str, Any]], list[Case]]) -> list[list[Case]]:
        """`expand` gives the suite's cases with a side's variables."""
        baseline = expand(self.sides[0].variables)
        chosen = [case for case in baseline if case.id in self.case_ids]
        if self.kind != "ab":
            return [[case] * len(self.sides) for case in chosen]
        others = counterparts(baseline, expand(self.sides[1].variables), self.varied)
        return [[case, others[case.id]] for case in chosen]

    def place(self, position: int) -> GridCell:
        rest, side = divmod(position, len(self.sides))
        return GridCell(*divmod(rest, len(self.case_ids)), side)

    def position(self, place: GridCell) -> int:
        return (place.round * len(self.case_ids) + place.case) * len(self.sides) + place.side


def counterparts(baseline: Sequence[Case], other: Sequence[Case], variable: str) -> dict[str, Case]:
    """By the id of each of the baseline's cases, the one that differs from it only by the variable."""

    def rest(case: Case) -> str:
        axes: Mapping[str, Any] = case.job.matrix
        kept = (name for name in case.parameters if variable not in (name, *names_in(axes.get(name))))
        return repr([case.job.name, *((name, case.parameters[name]) for name in kept)])

    others = {rest(case): case for case in other}
    if len(others) < len(other) or sorted(others) != sorted(map(rest, baseline)):
        raise BadInput(
            f"vary: the values of {variable} give different cases, which can't be paired; choose jobs"
        )
    return {case.id: others[rest(case)] for case in baseline}
