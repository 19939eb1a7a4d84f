"""What explains the difference between two trials, or a change, and where one trial's step goes."""

from collections.abc import Iterator
from dataclasses import replace

from benchfleet.errors import BadInput
from benchfleet.results.decisions import find_by_id
from benchfleet.results.messages import machine_name, step_in_words
from benchfleet.results.raw_files import RawFiles
from benchfleet.results.views.trials import find_trial, trials_beside
from benchfleet.results.why import TrialEvidence, explain, sides_of_change
from benchfleet.results.why_one import explain_step
from benchfleet.schema.measurement import Result
from benchfleet.schema.raw_format import MEASUREMENT_FILE, TRACE_FILE
from benchfleet.web import formatting as fmt
from benchfleet.web.content import Block, Cell, Columns, Link, Log, Notice, Page, Table
from benchfleet.web.pages.decisions import accepting
from benchfleet.web.source import Query, Source

_CAPTION = "Times are in seconds. Rows without a share are leads: they differ, at a cost that isn't known."


def why_page(source: Source, query: Query) -> Page:
    """Returns the page for the query's `change`, or for its trials `a` and `b`. `b` alone offers each `a`."""
    if change_id := query.one("change"):
        return _change_page(source, change_id)
    if not (b := query.one("b")):
        raise BadInput("name a change, as in why?change=ID, or two trials, as in why?a=ID&b=ID")
    if not (a := query.one("a")):
        return _choosing_page(source, b)
    sides = (TrialEvidence.in_warehouse(source.results, find_trial(source, one).trial_id) for one in (a, b))
    return _explaining_page(*sides)


def step_part_tables(source: Source, raw: RawFiles, trial: Result) -> Iterator[Block]:
    """Yields the tables of a trial's page that say where its step goes, and what was applied to it."""
    if not trial.first_step_s or MEASUREMENT_FILE not in raw.names():
        return
    side = TrialEvidence(raw.measurement())
    if not side.trial.step_parts:  # They were not always stored, and reading a trace takes time.
        side = TrialEvidence.in_warehouse(source.results, trial.trial_id)
    parts: Columns = {
        "What": lambda row: Cell(row[1], is_prose=True),
        "Time (s)": lambda row: _cell(row[2]),
        "Share (%)": lambda row: _cell(row[4]),
        "To try next": lambda row: Cell(row[3] or "", is_prose=True),
    }
    rows = explain_step(side).rows
    yield Table("step-parts", "Where a step goes", rows, parts, most_shown=len(rows))
    speedups: Columns = {
        "Speed-up": lambda speedup: speedup.name,
        "State": lambda speedup: Cell(speedup.state.replace("_", " "), detail=speedup.reason),
    }
    is_any_applied = any(speedup.state == "applied" for speedup in side.trial.speedups)
    yield Table("speedups", "Speed-ups", side.trial.speedups, speedups, folded=not is_any_applied)
    # The lines quote the script, so they are for those who may see its output.
    if is_any_applied and source.visitor.may("output", trial.suite or ""):
        lines = (line for speedup in side.trial.speedups for line in speedup.lines)
        yield Log("The lines that keep the speed-ups", "\n".join(lines), folded=True)


def _change_page(source: Source, change_id: str) -> Page:
    """Returns the page of a change or a sign of sickness, which can be accepted even if unexplained."""
    [answer] = find_by_id(source.results.select(source.everything), [change_id])
    try:
        page = _explaining_page(*sides_of_change(source.results, change_id, source.everything))
    except BadInput as error:
        notice = Notice(f"No two trials explain it: {error}.")
        page = Page(f"Why: {fmt.name_of_case(answer)}", [notice], has_filters=False)
    mark = answer.mark
    place = "the fleet" if mark.scope == "fleet" else mark.host and machine_name(mark.host, mark.node)
    move = f"{fmt.metric_name(answer.metric)} {step_in_words(answer)}"
    return replace(
        page,
        subtitle=f"{move}{f' on {place}' if place else ''}, from {answer.first_at:%Y-%m-%d}.",
        blocks=[*page.blocks, *accepting(source, answer)],
        links={"The case's history": Link.to("history", case=answer.case_id), **page.links},
    )


def _choosing_page(source: Source, trial_id: str) -> Page:
    trial = find_trial(source, trial_id)
    columns: Columns = {
        "Trial": lambda row: Cell(row.trial_id, link=Link.to("why", a=row.trial_id, b=trial_id)),
        "Case": fmt.name_of_case,
        "Host": lambda row: row.host,
        "Start (UTC)": lambda row: fmt.when(row.started_at),
        "Duration (s)": fmt.judged_duration,
    }
    caption = "One trusted trial of this job for each case, host and campaign: this case and host first."
    table = Table(
        "trials", "Choose the trial to hold it against", trials_beside(source, trial), columns, caption
    )
    blocks: list[Block] = [table if table.items else Notice("This job has no other trusted trial.")]
    return Page(f"Why: {fmt.name_of_case(trial)}", blocks, f"Trial {trial_id}", has_filters=False)


def _explaining_page(before: TrialEvidence, after: TrialEvidence) -> Page:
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
