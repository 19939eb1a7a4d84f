"""All the pages as one file that can be mailed."""

import base64
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from benchfleet.errors import BadInput
from benchfleet.results.filters import Filter
from benchfleet.results.views.nights import read_answers
from benchfleet.results.views.trials import (
    LIKELIEST_FIELDS,
    Limits,
    cases_on_hosts,
    count_trials,
    fields_to_compare,
)
from benchfleet.stats.trials import COLUMNS
from benchfleet.suite.base import digest
from benchfleet.web.content import EMPTY_PAGE, STATIC, Link, Page, Table, csv_bytes, render_html
from benchfleet.web.formatting import counted, name_of_case
from benchfleet.web.pages.comparison import comparison_page
from benchfleet.web.pages.fleet import fleet_page
from benchfleet.web.pages.history import history_page
from benchfleet.web.pages.last_night import last_night_page
from benchfleet.web.pages.tables import tables_page
from benchfleet.web.pages.trial import trial_page
from benchfleet.web.source import Query, Source

# With plotly.js's 5 MB, the file stays under what mail servers take.
_HISTORIES_BYTES, _TRIALS_BYTES = 4_000_000, 2_000_000
_MOST_COMPARISONS, _MOST_TRIALS = 4, 40
_LIMITS = Limits(trials=50_000, sides=600, sides_with_every_metric=200, campaigns=30)


def report_html(
    source: Source, query: Query, by: Sequence[str] = (), baseline: Sequence[str] = ()
) -> tuple[str, list[str]]:
    """Returns the file's HTML, and in words what was left out to keep it small.

    It opens with the tables of the suites that the query names. `baseline` replaces those of the tables.
    """
    query = source.with_filter(query)
    if source.is_empty():
        return _html(query, {Link(""): EMPTY_PAGE}, {}, []), []
    main = {}
    source.results.checked(Filter.parse([field for field in baseline if "=" in field]), may_be_empty=True)
    for suite in dict.fromkeys(query.all("suite")):
        if page := tables_page(source, query.wanted, suite, baseline):
            main[Link.to("tables", suite=suite)] = page
    if baseline and not main:
        raise BadInput("--baseline is for a suite's `tables`; give --suite with one that has some")
    histories_bytes = _HISTORIES_BYTES - sum(map(_size_bytes, main.values()))
    main[Link("")] = last_night_page(source, query)
    for field in by or _varied_fields(source, query):
        main[Link.to("compare", by=field)] = comparison_page(source, _with(query, by=field), _LIMITS)
    main |= {Link("fleet"): fleet_page(source, query), Link("history"): history_page(source, query)}
    case_links = [Link.to("history", case=case_id) for case_id in _case_ids(source, query)]
    trial_links = [Link.to("trial", id=trial_id) for trial_id in _trial_ids(source, query)]
    histories = dict(_fitting(source, query, history_page, case_links, histories_bytes))
    trials = dict(_fitting(source, query, trial_page, trial_links, _TRIALS_BYTES))
    left_out = []
    if missing := len(case_links) - len(histories):
        left_out.append(f"the histories of {counted(missing, 'case')}; those that changed came first")
    if missing := count_trials(source, query.wanted) - len(trials):
        left_out.append(f"the pages of {counted(missing, 'trial')}; the newest and least trusted came first")
    return _html(query, main, histories | trials, left_out), left_out


def _with(query: Query, **values: str) -> Query:
    return replace(query, pairs=(*query.pairs, *values.items()))


def _varied_fields(source: Source, query: Query) -> list[str]:
    fields = fields_to_compare(source, query.wanted, _LIMITS)
    varied = [name for name, varies in fields.items() if varies]
    return [name for name in varied if name in LIKELIEST_FIELDS or name not in COLUMNS][:_MOST_COMPARISONS]


def _case_ids(source: Source, query: Query) -> list[str]:
    cases = {row.case_id: row for row in cases_on_hosts(source, query.wanted)}
    changed = [row.case_id for row in read_answers(source, query.wanted)[0] if row.case_id in cases]
    return list(dict.fromkeys([*changed, *sorted(cases, key=lambda case_id: name_of_case(cases[case_id]))]))


def _trial_ids(source: Source, query: Query) -> list[str]:
    """Returns the newest trials, with one for each case and verdict before any second one."""
    selection, _ = source.newest(query.wanted, ["trial_id", "case_id", "verdict", "started_at"], 2000)
    newest = selection.trials.sort_values(["started_at", "trial_id"], ascending=False)
    newest["turn"] = newest.groupby(["case_id", "verdict"]).cumcount()
    return newest.sort_values(["turn", "verdict"], kind="stable")["trial_id"].tolist()[:_MOST_TRIALS]


def _fitting(
    source: Source,
    query: Query,
    build: Callable[[Source, Query], Page],
    links: Sequence[Link],
    left_bytes: int,
) -> Iterator[tuple[Link, Page]]:
    """Yields the links with their pages, for as long as these fit."""
    for link in links:
        page = build(source, _with(query, **dict(link.query)))
        left_bytes -= _size_bytes(page)
        if left_bytes < 0:
            return
        yield link, page


def _size_bytes(page: Page) -> int:
    return len(render_html("blocks.html", lambda link: link.url, csv_url_of=_csv_url, page=page).encode())


def _html(query: Query, main: dict[Link, Page], more: dict[Link, Page], left_out: Sequence[str]) -> str:
    anchors = {link: f"s{digest(link.url, 10)}" for link in main | more}
    return render_html(
        "document.html",
        partial(_url, anchors),
        csv_url_of=_csv_url,
        main=main,
        pages=main | more,
        anchors=anchors,
        left_out=left_out,
        query=query,
        made_at=datetime.now(UTC),
        static={name: path.read_text(encoding="utf-8") for name, path in STATIC.items()},
    )


def _url(anchors: dict[Link, str], link: Link) -> str | None:
    """Returns the anchor of a link's case, trial or fleet, or None if the file doesn't have that page."""
    key = Link(link.path, tuple(pair for pair in link.query if pair[0] in ("case", "id", "node")))
    return f"#{anchors[key]}" if key in anchors and (key.query or key.path == "fleet") else None


def _csv_url(table: Table, page: Page) -> str:
    return f"data:text/csv;base64,{base64.b64encode(csv_bytes(table, page, table.most_shown)).decode()}"
