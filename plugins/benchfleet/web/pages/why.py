"""What explains the difference between two trials, or a change."""

from benchfleet.errors import BadInput
from benchfleet.results.views.nights import job_of_change
from benchfleet.results.views.trials import find_trial
from benchfleet.results.why import TrialEvidence, explain, sides_of_change
from benchfleet.schema.raw_format import TRACE_FILE
from benchfleet.web import formatting as fmt
from benchfleet.web.content import Block, Cell, Columns, Link, Notice, Page, Table
from benchfleet.web.source import Query, Source

_CAPTION = "Times are in seconds. Rows without a share are leads: they differ, at a cost that isn't known."


def why_page(source: Source, query: Query) -> Page:
    """Returns the page for the query's `change`, or for its trials `a` and `b`."""
    if change_id := query.one("change"):
        # Knowing the change's job spares the analysis of every other job.
        job = job_of_change(source, change_id)
        among = source.everything.narrowed(job=[job]) if job else source.everything
        before, after = sides_of_change(source.results, change_id, among)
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
        *fmt.sample_notice(side.trial.source for side in (before, after)),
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
    return Page(f"Why: {fmt.name_of_case(after.trial)}", blocks, links=links, has_filters=False)


def _cell(value: object) -> Cell | None:
    if value is None:
        return None
    return fmt.number(value) if isinstance(value, float) else Cell(str(value))
