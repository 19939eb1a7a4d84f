"""The list of cases, which leads to each one's history."""

from dataclasses import replace
from typing import Any

from benchfleet.results.causes import causes
from benchfleet.web.content import Block, Cell, Notice, Page, Table
from benchfleet.web.pages.attention import attention_table, of_cause
from benchfleet.web.pages.tables import Columns, changes_table
from benchfleet.web.reading.answers import one_per_event, read_changes, read_sick_hosts
from benchfleet.web.reading.cases import cases_on_hosts
from benchfleet.web.source import Query, Source
from benchfleet.web.wording import count, name_of_case, sample_notice, some, when


def cases_page(source: Source, query: Query) -> Page:
    rows = cases_on_hosts(source, query.wanted)
    if not rows:
        return Page("History", [Notice("No trial matches these filters.")])
    cases: dict[str, list[Any]] = {}
    for row in sorted(rows, key=lambda row: (row.last_at is not None, row.last_at), reverse=True):
        cases.setdefault(row.history_id, []).append(row)
    history_ids = cases.keys() if query.wanted.values else None
    changes = read_changes(source, query.wanted, history_ids)
    found = causes(changes, read_sick_hosts(source, query.wanted, history_ids))
    found.sort(key=lambda cause: not cause.signs and cause.lead.accepted)
    columns: Columns = {
        "Case": lambda own: Cell(name_of_case(own[0]), link=query.link("history", case=own[0].case_id)),
        "Hosts": lambda own: some(row.host for row in own),
        "Trials": lambda own: count(sum(row.trials for row in own)),
        "Trusted": lambda own: count(sum(row.trusted_trials for row in own)),
        "Latest campaign (UTC)": lambda own: when(max((r.last_at for r in own if r.last_at), default=None)),
    }
    ordered = sorted(cases.values(), key=lambda own: name_of_case(own[0]))
    blocks: list[Block] = [
        *sample_notice(row.source for row in rows),
        attention_table(list(map(of_cause, found)), "What changed, by cause", "causes"),
        replace(changes_table(one_per_event(changes), with_case=True), title="Every change", folded=True),
        Table("cases", "Cases", ordered, columns, most_shown=300),
    ]
    return Page("History", blocks, "Choose a case to see it night by night.")
