"""What explains the difference between two trials, or a change."""

from benchfleet.errors import BadInput
from benchfleet.results.filters import Filter
from benchfleet.results.why import TrialEvidence, explain, sides_of_change
from benchfleet.schema.raw_format import TRACE_FILE
from benchfleet.store.warehouse.schema import changes
from benchfleet.web.content import Block, Cell, Link, Notice, Page, Table
from benchfleet.web.pages.tables import Columns
from benchfleet.web.pages.trial import find_trial
from benchfleet.web.source import Query, Source, narrowed
from benchfleet.web.wording import name_of_case, number, sample_notice

_CAPTION = "Times are in seconds. Rows without a share are leads: they differ, at a cost that isn't known."


def why_page(source: Source, query: Query) -> Page:
    if change_id := query.one("change"):
        before, after = sides_of_change(source.results, change_id, _around(source, change_id))
    elif (a := query.one("a")) and (b := query.one("b")):
        before, after = (
            TrialEvidence.in_warehouse(source.results, find_trial(source, one).trial_id) for one in (a, b)
        )
    else:
        raise BadInput("name a change, as in why?change=ID, or two trials, as in why?a=ID&b=ID")
    explanation = explain(before, after)
    columns: Columns = {
        "Kind": lambda row: row[0],
        "What": lambda row: row[1],
        "Before": lambda row: _cell(row[2]),
        "After": lambda row: _cell(row[3]),
        "Share of the difference (%)": lambda row: _cell(row[4]),
    }
    blocks: list[Block] = [
        *sample_notice(side.trial.source for side in (before, after)),
        Notice(explanation.summary),
        *(Notice(text, "warning") for text in explanation.missing),
    ]
    if explanation.rows:
        blocks.append(Table("why", "Largest first", explanation.rows, columns, _CAPTION))
    links = {}
    for when, side in (("before", before), ("after", after)):
        links[f"The trial {when}"] = Link.to("trial", id=side.trial.trial_id)
        if side.profile:
            links[f"The trace {when}, for Perfetto"] = Link.to("raw", id=side.trial.trial_id, name=TRACE_FILE)
    return Page(f"Why: {name_of_case(after.trial)}", blocks, links=links, has_filters=False)


def _around(source: Source, change_id: str) -> Filter:
    """An id that the latest analysis has spares the analysis of every other job."""
    rows = source.rows(changes.select().where(changes.c.change_id == change_id))
    return narrowed(source.everything, job=[rows[0].job]) if rows else source.everything


def _cell(value: object) -> Cell | None:
    if value is None:
        return None
    return number(value) if isinstance(value, float) else Cell(str(value))
