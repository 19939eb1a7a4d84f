"""What a page is built from: who is looking, what they asked for, and the results that they may see."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from benchfleet.errors import BadInput
from benchfleet.results.filters import Filter
from benchfleet.results.migrate import open_warehouse
from benchfleet.results.results import Results
from benchfleet.results.views.view import View
from benchfleet.schema.outcome import HostProgress
from benchfleet.settings import Settings
from benchfleet.store.raw import Store
from benchfleet.suite.campaign import Campaign, Trial
from benchfleet.suite.files import read_fleet
from benchfleet.web.content import Link, Notice

Right = Literal["results", "output", "cancel", "resume", "decide"]


@dataclass(frozen=True)
class Run:
    """What Airflow knows of a campaign's DAG run."""

    suite: str
    dag_id: str
    run_id: str | None
    """None if this Airflow has no run of the campaign."""
    state: Literal["running", "waiting", "cancelling", "cancelled", "ended"]
    """A `waiting` run resumes one that is still `cancelling`, which is to load the trials that ran."""
    error: str | None = None
    campaign_id: str | None = None
    """Of a run that resumes a campaign, it is known before the plan."""
    campaign: Campaign | None = None
    """None until it has been planned."""
    progress: Mapping[str, HostProgress] = field(default_factory=dict)
    steps: Mapping[str, str] = field(default_factory=dict)
    """The step that each busy lane is in."""
    trial_s: Mapping[str, float] = field(default_factory=dict)
    """How long each lane's trials have taken on average, with their preparation."""
    failed: Mapping[str, Collection[int]] = field(default_factory=dict)
    """The positions of each lane's trials that failed."""
    waits_for: Mapping[str, tuple[str, str, str]] = field(default_factory=dict)
    """By lane: the suite, DAG and run of another campaign whose trial has it."""
    resume_run_id: str | None = None
    """The id for the campaign's next run. Airflow refuses it a second time."""

    @property
    def is_active(self) -> bool:
        """Whether it has trials still to run."""
        return self.state in ("running", "waiting")


class Visitor:
    """Who is looking. This one may do everything; `airflow/pages.py` has the one that asks Airflow."""

    name: str | None = None

    def may(self, right: Right, suite: str) -> bool:
        """Returns whether the visitor has a right on a suite."""
        return True

    def dag_of(self, suite: str) -> str | None:
        """Returns the id of a suite's DAG, or None if Airflow doesn't have the suite."""
        return None

    def run(self, dag_id: str, run_id: str) -> Run | None:
        """Returns a campaign's run, from its own ids or from those of one of its trials' runs."""
        return None

    def run_of(self, campaign: Campaign) -> Run | None:
        """Returns the run that says where a campaign stands, of all that began and resumed it."""
        return None

    def log(self, trial: Trial, step: str) -> list[str]:
        """Returns the last lines of a step's log."""
        return []


_FILTERS = ("suite", "job", "host", "campaign", "where", "since", "until")
CHOICES = ("case", "by", "baseline", "ignore", "metric")
_OPTIONS = ("id", "node", "csv", "change", "a", "b", "dag", "run", "trial", "lane")


@dataclass(frozen=True)
class Query:
    """The parameters of a page's URL, which include the commands' filters."""

    pairs: tuple[tuple[str, str], ...] = ()
    wanted: Filter = field(default_factory=Filter)
    """The trials to show, once `Source.with_filter` has checked the parameters."""

    def check(self) -> None:
        """Raises for a value that no database would take."""
        for name in (name for name, value in self.pairs if "\0" in value):
            raise BadInput(f"{name} holds a null character")

    def warnings(self) -> list[Notice]:
        """Returns a notice of unknown parameters. They are no error, as mail and chat add some to links."""
        unknown = {name for name, _ in self.pairs} - {*_FILTERS, *CHOICES, *_OPTIONS}
        words = f"Ignored: {', '.join(sorted(unknown))}. The filters are {', '.join(_FILTERS)}."
        return [Notice(words, "warning")] if unknown else []

    def all(self, name: str) -> list[str]:
        """Returns a parameter's values, without the empty ones that a form also sends."""
        return [value for key, value in self.pairs if key == name and value]

    def one(self, name: str) -> str | None:
        """Returns a parameter's last value, or None."""
        return next(reversed(self.all(name)), None)

    def link(self, path: str, **changed: str) -> Link:
        """Returns a link to a page with the same filters, and these parameters added or replaced."""
        kept = [(name, value) for name, value in self.pairs if value and name in _FILTERS]
        return Link(path, (*(pair for pair in kept if pair[0] not in changed), *changed.items()))


@dataclass(frozen=True)
class Source(View):
    """The results that one visitor may see, and the settings that lead to the suites and hosts."""

    settings: Settings
    visitor: Visitor

    @classmethod
    def of(cls, settings: Settings, visitor: Visitor | None = None) -> Self:
        """Opens the warehouse and the store that the settings name."""
        results = Results.of(open_warehouse(settings), Store.of(settings))
        return cls(results, settings, visitor or Visitor())

    def may_see(self, suite: str) -> bool:
        return self.visitor.may("results", suite)

    def drained_hosts(self) -> set[str]:
        """Returns the hosts that fleet.yaml marks as drained."""
        with suppress(BadInput):  # The fleet's page shows the error.
            return {
                name for name, entry in read_fleet(self.settings.include).all_hosts().items() if entry.drained
            }
        return set()

    def unchecked_filter(self, query: Query) -> Filter:
        """Returns the filter that a query spells, without the hidden suites."""
        fields = {name: query.all(name) or None for name in ("suite", "job", "host", "campaign", "case")}
        wanted = Filter.of(query.all("where"), query.one("since"), query.one("until"), **fields)
        return replace(wanted, hidden_suites=self.everything.hidden_suites)

    def with_filter(self, query: Query, may_be_empty: bool = False) -> Query:
        """Returns the query with its checked filter in `wanted`, and a campaign's id in place of `latest`."""
        wanted = self.results.checked(self.unchecked_filter(query), may_be_empty)
        named = [("campaign", name) for name in wanted.values["campaign_id"]] if query.all("campaign") else []
        return Query((*(pair for pair in query.pairs if pair[0] != "campaign"), *named), wanted)
