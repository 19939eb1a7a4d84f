"""What needs attention after a night, worst first."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import pandas as pd
import sqlalchemy as sa

from benchfleet.errors import BadInput
from benchfleet.results.causes import Cause, group_findings, middle_sized, way_in_words
from benchfleet.results.filters import Filter
from benchfleet.results.messages import machine_name, peers_in_words, step_in_words
from benchfleet.results.views.nights import Night
from benchfleet.stats.trials import as_text
from benchfleet.store.warehouse import schema
from benchfleet.store.warehouse.load import batched
from benchfleet.store.warehouse.schema import DETAILS
from benchfleet.suite.files import read_fleet
from benchfleet.web.content import Cell, Link, Table, Tone
from benchfleet.web.reading import gaps
from benchfleet.web.reading.answers import tone_of
from benchfleet.web.source import Source
from benchfleet.web.wording import (
    VERDICT_TONES,
    counted,
    metric_name,
    name_of_case,
    some,
    with_short_hashes,
)


@dataclass(frozen=True)
class Item:
    kind: str
    tone: Tone
    what: str
    link: Link | None
    evidence: str
    remedy: str | None = None


def attention_table(items: Sequence[Item], title: str = "Worst first", name: str = "attention") -> Table:
    return Table(
        name,
        title,
        items,
        {
            "Kind": lambda item: Cell(item.kind, tone=item.tone),
            "What": lambda item: Cell(item.what, link=item.link),
            "Evidence, and what to do": lambda item: Cell(item.evidence, detail=item.remedy, is_prose=True),
        },
        most_shown=25,
    )


def of_campaigns(campaigns: Sequence[Any]) -> Iterator[Item]:
    for row in campaigns:
        if evidence := row.problem or row.unfinished:
            kind, link = "failed" if row.problem else "unfinished", Link.to("campaign", id=row.campaign_id)
            yield Item(kind, "bad", f"Campaign {row.campaign_id}", link, evidence)


def of_project(source: Source, wanted: Filter) -> Iterator[Item]:
    """What is wrong now, whatever last night was."""
    suites = gaps.suites_in_project(source, wanted)
    for suite in (suite for suite in suites if suite.error):
        yield Item("broken", "bad", f"The suite {suite.name} can't run", None, str(suite.error))
    for name, due in gaps.missed(source, suites, datetime.now(UTC)):
        evidence = f"It was due at {due:%Y-%m-%d %H:%M} UTC, and has had no campaign since."
        remedy = "Check that Airflow is up and that its DAG isn't paused. `benchfleet doctor` looks for both."
        yield Item("missed", "bad", f"The suite {name} didn't run", None, evidence, remedy)


def of_silence(source: Source, wanted: Filter, night: Night) -> Iterator[Item]:
    drained = set()
    with suppress(BadInput):  # The fleet's page shows the error.
        drained = {name for name, entry in read_fleet(source.include).hosts.items() if entry.drained}
    for column in ("host", "suite"):
        explained = {
            *night.trials[column],
            *(drained if column == "host" else (row.suite for row in night.campaigns)),
        }
        for name, last_at in gaps.silent(source, wanted, column, night.at).items():
            if name not in explained:
                evidence = f"It used to run regularly, and has had no trial since {last_at:%Y-%m-%d}."
                remedy = "If that is meant, mark it as drained in fleet.yaml." if column == "host" else None
                link = Link.to("history", **{column: name})
                yield Item("silent", "warning", f"The {column} {name}", link, evidence, remedy)


def of_cause(cause: Cause) -> Item:
    return _of_sick_host(cause) if cause.signs else _of_step(cause)


def _of_sick_host(cause: Cause) -> Item:
    largest = cause.lead
    others = f" It shows in {counted(cause.cases, 'case')}." if cause.cases > 1 else ""
    move, peers = step_in_words(largest), peers_in_words(largest.metric, largest.peers_change_pct)
    if largest.symptom == "hotter":
        move, peers = f"{largest.after - largest.before:+.0f} °C", ""
    evidence = (
        f"{metric_name(largest.metric)} {move} "
        f"since {largest.first_at:%Y-%m-%d} in {name_of_case(largest)}"
        f"{peers}.{others}"
    )
    what = f"{machine_name(largest.host, largest.node)} is {some(sign.symptom for sign in cause.signs)}"
    way_out = "have the pool's scheduler drain it" if largest.node else "mark it as drained in fleet.yaml"
    leads = _leads(cause.changes)
    remedy = f"{leads}Check its cooling and settings, or {way_out}. {_how_to_accept(cause)}"
    return Item("sick host", "bad", what, Link.to("fleet", host=largest.host), evidence, remedy)


def _of_step(cause: Cause) -> Item:
    lead = cause.lead
    host = None if lead.scope == "fleet" else lead.host
    place = " on the fleet" if lead.scope == "fleet" else f" on {host}" if host else ""
    what = name_of_case(lead) if cause.cases == 1 else f"{cause.cases:,} cases of {lead.suite or 'no suite'}"
    moves = ", ".join(
        f"{metric_name(name)} {step_in_words(middle_sized(rows))}" for name, rows in cause.by_metric().items()
    )
    state = ", accepted" if lead.accepted else ", provisional" if lead.provisional else ""
    evidence = f"{moves} from {lead.first_at:%Y-%m-%d}{state}."
    if cause.cases > 1:
        evidence += f" These are the middle sizes, in {some(row.job for row in cause.changes)}."
    advice = "" if lead.accepted or lead.worse is False else _how_to_accept(cause)
    link = Link.to("history", case=lead.case_id, host=host)
    return Item(
        way_in_words(lead), tone_of(lead), what + place, link, evidence, _leads(cause.changes) + advice
    )


def _leads(changes: Sequence[Any]) -> str:
    leads = Counter(filter(None, (row.environment_changes for row in changes)))
    return "".join(f"Also changed: {with_short_hashes(words)}. " for words, _ in leads.most_common(1))


def _how_to_accept(cause: Cause) -> str:
    return f"If it is meant: `benchfleet accept {cause.lead.change_id}{' --all-cases' * (cause.cases > 1)}`"


def of_findings(source: Source, trials: pd.DataFrame, verdict: str) -> Iterator[Item]:
    """One for each distinct finding that gave trials this verdict, with the first such trial."""
    table, own = DETAILS["findings"], trials[trials["verdict"] == verdict].set_index("trial_id")
    query = sa.select(table, schema.trials.c.host).join(
        schema.trials, schema.trials.c.trial_id == table.c.trial_id
    )
    query = query.where(table.c.verdict == verdict).order_by(table.c.trial_id)
    batches = (query.where(table.c.trial_id.in_(ids)) for ids in batched(own.index, 5000))
    for found in group_findings(row for batch in batches for row in source.rows(batch)):
        rows, first = own[own.index.isin([finding.trial_id for finding in found])], found[0]
        hosts = some(rows["host"].dropna())
        what = f"{first.code}: {counted(len(rows), 'trial')} of {some(rows['job'])}"
        is_alike = len({finding.evidence for finding in found}) == 1
        yield Item(
            verdict,
            VERDICT_TONES[verdict],
            what + (f" on {hosts}" if hosts else ""),
            Link.to("trial", id=first.trial_id),
            first.evidence if is_alike else f"In one of them: {first.evidence}",
            first.remedy,
        )


def of_unstable(nights: pd.DataFrame) -> Iterator[Item]:
    for _, rows in nights[nights["unstable"]].groupby("case_id"):
        first, hosts = next(rows.itertuples()), some(rows["host"])
        yield Item(
            "unstable",
            "warning",
            name_of_case(first) + (f" on {hosts}" if hosts else ""),
            Link.to("history", case=as_text(first.case_id)),
            "Its durations drift or split into groups, so it has no mean.",
            "Look for what differs between its trials, such as a cache that fills.",
        )
