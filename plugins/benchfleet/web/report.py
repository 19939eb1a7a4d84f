"""All the pages as one file that can be mailed."""

import base64
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

import sqlalchemy as sa

from benchfleet.stats.trials import COLUMNS
from benchfleet.store.warehouse.schema import trials
from benchfleet.suite.base import digest
from benchfleet.web import render
from benchfleet.web.content import Link, Page, Table
from benchfleet.web.pages.cases import cases_page
from benchfleet.web.pages.comparison import comparison_page
from benchfleet.web.pages.fleet import fleet_page
from benchfleet.web.pages.history import history_page
from benchfleet.web.pages.last_night import last_night_page
from benchfleet.web.pages.trial import trial_page
from benchfleet.web.reading.answers import read_changes
from benchfleet.web.reading.cases import cases_on_hosts
from benchfleet.web.reading.compared import Limits, fields_to_compare
from benchfleet.web.source import Query, Source
from benchfleet.web.wording import counted, name_of_case

# With plotly.js's 5 MB, the file stays under what mail servers take.
_HISTORIES_BYTES, _TRIALS_BYTES = 4_000_000, 2_000_000
_MOST_COMPARISONS, _MOST_TRIALS = 4, 40
_LIMITS = Limits(trials=50_000, sides=600, sides_with_every_metric=200, campaigns=30)
_ASKED_FOR = ("framework", "precision", "gpu_name", "batch_size", "gpu_count", "wrapper", "host")


@dataclass(frozen=True)
class _ReportSection:
    link: Link
    page: Page


def report_html(source: Source, query: Query, by: Sequence[str] = ()) -> tuple[str, list[str]]:
    """The HTML, and what was left out of it."""
    query = source.checked(query)
    if source.is_empty():
        return _report_html(query, [_ReportSection(Link(""), render.EMPTY)], [], []), []
    main = [
        _ReportSection(Link(""), last_night_page(source, query)),
        *(
            _ReportSection(
                Link.to("compare", by=name), comparison_page(source, _with(query, by=name), _LIMITS)
            )
            for name in by or _varied_fields(source, query)
        ),
        _ReportSection(Link("fleet"), fleet_page(source, query)),
        _ReportSection(Link("history"), cases_page(source, query)),
    ]
    case_ids, (trial_ids, trial_count) = _case_ids(source, query), _trial_ids(source, query)
    histories = list(_fitting(source, query, history_page, "history", "case", case_ids, _HISTORIES_BYTES))
    details = list(_fitting(source, query, trial_page, "trial", "id", trial_ids, _TRIALS_BYTES))
    left_out = []
    if missing := len(case_ids) - len(histories):
        left_out.append(f"the histories of {counted(missing, 'case')}; those that changed came first")
    if missing := trial_count - len(details):
        left_out.append(f"the pages of {counted(missing, 'trial')}; the newest and least trusted came first")
    return _report_html(query, main, [*histories, *details], left_out), left_out


def _with(query: Query, **values: str) -> Query:
    return replace(query, pairs=(*query.pairs, *values.items()))


def _varied_fields(source: Source, query: Query) -> list[str]:
    fields = fields_to_compare(source, query.wanted, _LIMITS)
    varied = [
        name for name, varies in fields.items() if varies and (name in _ASKED_FOR or name not in COLUMNS)
    ]
    return varied[:_MOST_COMPARISONS]


def _case_ids(source: Source, query: Query) -> list[str]:
    cases = {row.case_id: row for row in cases_on_hosts(source, query.wanted)}
    changed = [row.case_id for row in read_changes(source, query.wanted, None) if row.case_id in cases]
    return list(dict.fromkeys([*changed, *sorted(cases, key=lambda case_id: name_of_case(cases[case_id]))]))


def _trial_ids(source: Source, query: Query) -> tuple[list[str], int]:
    """Of the newest trials, one for each case and verdict before any second. And how many there are."""
    selection, _ = source.newest(query.wanted, ["trial_id", "case_id", "verdict", "started_at"], 2000)
    newest = selection.trials.sort_values(["started_at", "trial_id"], ascending=False)
    newest["turn"] = newest.groupby(["case_id", "verdict"]).cumcount()
    with source.warehouse.reading() as connection:
        every = sa.select(sa.func.count()).select_from(trials).where(*query.wanted.conditions(connection))
        total = connection.execute(every).scalar_one()
    return newest.sort_values(["turn", "verdict"], kind="stable")["trial_id"].tolist()[:_MOST_TRIALS], total


def _fitting(
    source: Source,
    query: Query,
    build: Callable[[Source, Query], Page],
    path: str,
    key: str,
    ids: Sequence[str],
    left_bytes: int,
) -> Iterator[_ReportSection]:
    for one in ids:
        page = build(source, _with(query, **{key: one}))
        left_bytes -= len(render.html("blocks.html", lambda link: link.url, _csv_url, page=page).encode())
        if left_bytes < 0:
            return
        yield _ReportSection(Link.to(path, **{key: one}), page)


def _report_html(
    query: Query, main: Sequence[_ReportSection], more: Sequence[_ReportSection], left_out: Sequence[str]
) -> str:
    anchors = {section.link: f"s{digest(section.link.url, 10)}" for section in (*main, *more)}
    return render.html(
        "document.html",
        partial(_url, anchors),
        _csv_url,
        main=main,
        more=more,
        anchors=anchors,
        left_out=left_out,
        query=query,
        made_at=datetime.now(UTC),
        static={name: path.read_text(encoding="utf-8") for name, path in render.STATIC.items()},
    )


def _url(anchors: dict[Link, str], link: Link) -> str | None:
    """A link leads to its case, trial or the fleet, if the file has that."""
    key = Link(link.path, tuple(pair for pair in link.query if pair[0] in ("case", "id", "node")))
    return f"#{anchors[key]}" if key in anchors and (key.query or key.path == "fleet") else None


def _csv_url(table: Table, page: Page) -> str:
    content = render.csv_text(table, page, table.most_shown).encode("utf-8-sig")
    return f"data:text/csv;base64,{base64.b64encode(content).decode()}"
