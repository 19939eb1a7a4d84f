"""Everything that says whether a regression is open gives the same answer, and it is the true one."""

import random
import re
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from benchfleet import Results
from benchfleet.cli.main import app
from benchfleet.ingest.batch import Batch
from benchfleet.ingest.pipeline import Ingest
from benchfleet.results import messages
from benchfleet.settings import SHIPPED, Settings
from benchfleet.store.decisions import read_marks
from benchfleet.store.warehouse.query import run_sql
from tests.store.warehouse.trials import FIRST_NIGHT, trial
from tests.web.nights import campaign
from tests.web.site import Site

HOSTS, NODE_FACTORS = ("a", "b", "pool"), {"n1": 1.0, "n2": 1.02, "n3": 0.985}
# Any two levels are at least 13% apart, and a trial's noise is 0.2%.
LEVELS = (1.0, 1.3, 1.144, 0.8, 1.6)
STEP_NIGHTS, ACCEPTING_NIGHT, LAST_NIGHT = (7, 13, 19), 17, 24


@dataclass(frozen=True)
class Course:
    """How slow a job is on one host: from 1 to each of `levels` in turn, and a factor on its last night."""

    levels: tuple[float, float, float]
    last_night: float = 1.0

    def level(self, night):
        reached = [1.0, *(level for at, level in zip(STEP_NIGHTS, self.levels, strict=True) if at <= night)]
        return reached[-1] * (self.last_night if night == LAST_NIGHT else 1)


@dataclass(frozen=True)
class Job:
    suite: str
    courses: dict[str, Course]
    ending: str = "whole"
    missed_nights: int = 0
    is_accepted: bool = False
    """Whatever is open on ACCEPTING_NIGHT is accepted then."""

    def open_nights(self, host):
        """The truth: the nights of the slowdowns that nobody accepted and that never came back."""
        course, baselines = self.courses[host], {}
        for night in range(1, LAST_NIGHT + 1 - self.missed_nights):
            before, after = course.level(night - 1), course.level(night)
            if after > before:
                baselines[night] = before
            elif night < LAST_NIGHT:  # One good night undoes nothing.
                baselines = {start: level for start, level in baselines.items() if after > level}
            if self.is_accepted and night == ACCEPTING_NIGHT:
                baselines = {}
        return set(baselines)


courses = st.builds(Course, st.tuples(*[st.sampled_from(LEVELS)] * 3), st.sampled_from([1.0, 1.4, 0.6]))
alone = st.dictionaries(st.sampled_from(HOSTS), courses, min_size=1)
together = courses.map(lambda course: dict.fromkeys(HOSTS, course))
jobs = st.builds(
    Job,
    st.sampled_from(["vision", "speech"]),
    alone | together,
    st.sampled_from(["whole", "stopped", "stopped with a throughput"]),
    st.integers(0, 2),
    st.booleans(),
)
STEADY = Course((1.0, 1.0, 1.0))


def trials_of(name, job, night, spoilt_night):
    if night > LAST_NIGHT - job.missed_nights and night != spoilt_night:
        return
    noise = random.Random(f"{name} {night}")
    for host, course in job.courses.items():
        for repetition in (1, 2, 3):
            node = noise.choice(list(NODE_FACTORS)) if host == "pool" else None
            slowness = course.level(night) * NODE_FACTORS.get(node, 1) * noise.gauss(1, 0.002)
            slowness *= 2 if night == spoilt_night else 1
            figures = {"duration_s": 100 * slowness}
            if job.ending != "whole":  # How long the probe let it run says nothing of its speed.
                figures = {"duration_s": noise.uniform(10, 30), "stopped_when_measured": True}
                figures |= {"step_time_p50_s": 0.1 * slowness, "steps": 100}
            if job.ending == "stopped with a throughput":
                figures |= {"throughput": 500 / slowness, "throughput_unit": "samples/s"}
            yield trial(night, repetition, host, name, job.suite, nodes=node, verdict=None, **figures)


def benchfleet(*arguments):
    return CliRunner().invoke(app, list(arguments))


def run_nights(site, named_jobs, nights, spoilt_night):
    """Loads the nights, excludes the spoilt one, and returns the alerts of the analysis that follows."""
    ingest, alerts = Ingest(site.settings), []
    trials = [
        one
        for night in nights
        for name, job in named_jobs.items()
        for one in trials_of(name, job, night, spoilt_night)
    ]
    assert set(ingest.run([Batch(trials)]).verdicts) == {"trusted"}
    for suite, night in {(one.suite, (one.started_at - FIRST_NIGHT).days) for one in trials}:
        campaign(site, night, campaign_id=f"{suite}-{night}", suite=suite)
        if night == spoilt_night:
            assert benchfleet("exclude", "--campaign", f"{suite}-{night}", "--note", "Hot.").exit_code == 0
    ingest.analyse(alerts.append)
    return "\n".join(alerts)


def open_changes(**filters):
    changes = Results().changes(**filters)
    return changes[changes["state"] == "open"]


def red_on_last_night(site, **filters):
    """The count on its tile of regressions, and the ids of the changes that it advises accepting."""
    count = re.search(r"Changes for the worse</dt><dd>(\d+)", site.html("", **filters))[1]
    lines = [row["Notes"] for row in site.table("", "attention", **filters) if row["Kind"] != "sick host"]
    return int(count), set(re.findall(r"benchfleet accept (\w+)", " ".join(lines)))


@pytest.mark.heavy
@settings(
    max_examples=10, derandomize=True, deadline=None, database=None, phases=[Phase.explicit, Phase.generate]
)
@given(st.lists(jobs, min_size=2, max_size=3), st.sampled_from([None, 10, LAST_NIGHT + 1]))
# These are partly undone, wholly undone, and standing in a case that missed the latest night.
@example(
    [
        Job("vision", {"a": Course((1.3, 1.144, 1.144))}),
        Job("vision", {"a": STEADY, "b": STEADY, "pool": Course((1.0, 1.3, 1.0))}, "stopped"),
        Job("vision", {"b": Course((1.0, 1.3, 1.3))}, "stopped", missed_nights=1),
    ],
    None,
)
def test_every_reader_knows_which_regressions_are_open(some_jobs, spoilt_night):
    named_jobs = {f"job-{number}": job for number, job in enumerate(some_jobs)}
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        patch.setenv("BENCHFLEET_HOME", home)
        patch.setattr(messages, "MOST_LINES", 1000)
        site = Site(Settings(Path(home), Path(home)))
        run_nights(site, named_jobs, range(ACCEPTING_NIGHT + 1), spoilt_night)
        for name in (name for name, job in named_jobs.items() if job.is_accepted):
            if ids := list(open_changes(job=name)["change_id"]):
                assert benchfleet("accept", *ids).exit_code == 0
        alerts = run_nights(site, named_jobs, range(ACCEPTING_NIGHT + 1, LAST_NIGHT + 2), spoilt_night)
        check_readers(site, named_jobs, alerts)


def check_readers(site, named_jobs, alerts):
    places = [(job.suite, name, host) for name, job in named_jobs.items() for host in job.courses]
    truth = {(*place, night) for place in places for night in named_jobs[place[1]].open_nights(place[2])}
    changes = list(open_changes().itertuples())
    assert {(row.suite, row.job, row.host, (row.first_at - FIRST_NIGHT).days) for row in changes} == truth
    open_ids = {row.change_id for row in changes}

    gate = benchfleet("changes", "--fail-above-pct", "1", "--allow-unjudged")
    failure = str(gate.exception or "") + gate.stderr.partition("the gate failed")[2]
    assert set(re.findall(r"\[(\w+)\]", failure)) == open_ids
    assert (gate.exit_code == 0) == (not truth), failure

    columns, rows = run_sql(site.warehouse, (SHIPPED / "include/sql/open_regressions.sql").read_text())
    assert {row[columns.index("change_id")] for row in rows} == open_ids

    assert set(re.findall(r"\(worse.*\[(\w+)\]", alerts)) <= open_ids
    told = read_marks(site.warehouse, "told_changes")
    for row in changes:
        assert any(
            (mark.case_id, mark.metric) == (row.case_id, row.metric)
            and abs(mark.first_at - row.first_at) < timedelta(days=1)
            and (mark.host == row.host or mark.scope == "fleet")
            for mark in told
        ), row

    gauge = site.gauge("open_regressions", "suite")
    assert red_on_last_night(site)[0] == sum(gauge.values())
    by_suite = [{"suite": suite} for suite in {place[0] for place in places}]
    by_host = [{"host": host} for host in {place[2] for place in places}]
    by_place = [dict(zip(("suite", "job", "host"), place, strict=True)) for place in places]
    for filters in ({}, *by_suite, *by_host, *by_place):
        shown = [row for row in changes if all(getattr(row, name) == one for name, one in filters.items())]
        count, advised_ids = red_on_last_night(site, **filters)
        assert bool(count) == bool(shown) and advised_ids <= {row.change_id for row in shown}, filters
        if filters in by_suite:
            assert count == gauge[filters["suite"]]
        if filters in by_place:  # Steps of several cases or hosts may share a cause, but these can't.
            assert count == len(named_jobs[filters["job"]].open_nights(filters["host"])), filters
