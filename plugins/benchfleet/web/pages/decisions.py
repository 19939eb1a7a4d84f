"""Decisions in the pages: their list, the forms that make and undo them, and what those forms send."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from pydantic import BaseModel, ValidationError

from benchfleet.errors import BadInput, BenchfleetError, NotFound
from benchfleet.results import decisions
from benchfleet.results.filters import moment
from benchfleet.results.views.decisions import Decision, Subject, acceptances, standing_decisions, suites_of
from benchfleet.results.views.nights import open_causes, read_answers
from benchfleet.stats.history.changes import Change
from benchfleet.store.warehouse.query import stored_suites
from benchfleet.web import formatting as fmt
from benchfleet.web.content import Action, Block, Cell, Choice, Columns, Link, Notice, Page, Table
from benchfleet.web.source import Query, Source

_DONE = {"change": "accepted", "campaign": "excluded", "trial": "excluded", "annotation": "annotated"}
_NOTE = Choice("note", "Note, for whoever reads this later")


class NotAllowed(BenchfleetError):
    """A decision about a suite on which the visitor may not decide."""


class _Request(BaseModel, extra="forbid"):
    subject: Subject
    id: str = ""
    undo: bool = False
    note: str = ""
    all_cases: bool = False
    host: str = ""
    at: str = ""


def decisions_page(source: Source, query: Query) -> Page:
    """Returns the page of every decision that stands."""
    standing = standing_decisions(source)
    advice = "Accept a change under its Why, and exclude a campaign or a trial on its page."
    blocks: list[Block] = [
        decisions_table(source, standing) if standing else Notice("Nothing has been decided yet."),
        *annotating(source, source.recent_names()["host"]),
    ]
    return Page("Decisions", blocks, advice if _may_decide_any(source) else None, has_filters=False)


def decisions_table(source: Source, standing: Sequence[Decision]) -> Table:
    """Returns the table of these decisions, each with its Undo if the visitor may press it."""
    columns: Columns = {
        "Decision": lambda one: Cell(_DONE[one.subject], tone="plain"),
        "What": lambda one: Cell(one.what, link=_link(one)),
        "Note": lambda one: one.note,
        "By": lambda one: one.by or "not recorded",
        "At (UTC)": lambda one: fmt.when(one.at),
        "": lambda one: Cell("", action=next(_undoing(source, one), None)),
    }
    return Table("decisions", "Decisions", standing, columns, most_shown=200)


def _link(one: Decision) -> Link | None:
    if one.subject == "change":
        return Link.to("why", change=one.id)
    if one.subject == "campaign":  # An import has no page of its own.
        return Link.to("", campaign=one.id)
    return Link.to("trial", id=one.id) if one.subject == "trial" else None


def accepting(source: Source, answer: decisions.Answer) -> Iterator[Block]:
    """Yields who accepted a change or a sign of sickness, and the forms to accept it and to undo that."""
    standing = [one for one in acceptances(source) if any(map(answer.identity.matches, one.marks))]
    for one in standing:
        who, note = f" by {one.by}" if one.by else "", f": {one.note}" if one.note else "."
        yield Notice(f"Accepted{who} on {one.at:%Y-%m-%d}{note}", "good")
        yield from _undoing(source, one)
    is_open = answer.state == "open" if isinstance(answer, Change) else not standing
    if is_open and _may_decide(source, [answer.suite or ""]):
        causes = open_causes(*read_answers(source, source.everything))
        cases = [c.cases for c in causes if any(row.change_id == answer.change_id for row in c.rows)]
        fields = [_NOTE]
        if cases and cases[0] > 1:
            options = {"true": f"all {cases[0]:,} with this cause", "false": "only this one"}
            fields.append(Choice("all_cases", "Cases", "true", options))
        yield Action("Accept", "POST", "decisions", {"subject": "change", "id": answer.change_id}, fields)


def excluding(source: Source, subject: Subject, its_id: str, is_counted: bool) -> Iterator[Action]:
    """Yields the form that undoes the exclusion of a campaign or a trial, or excludes one that counts."""
    if standing := [one for one in standing_decisions(source) if (one.subject, one.id) == (subject, its_id)]:
        yield from _undoing(source, standing[0], "Undo the exclusion")
    elif is_counted and _may_decide(source, suites_of(source, subject, its_id)):
        body, title = {"subject": subject, "id": its_id}, f"Exclude this {subject} from every answer"
        yield Action("Exclude", "POST", "decisions", body, [_NOTE], folded_under=title)


def annotating(source: Source, hosts: Iterable[str]) -> Iterator[Action]:
    """Yields the form that marks an event on the histories of one of these hosts, or of all."""
    if _may_decide(source, [""]):
        fields = [
            Choice("note", "What happened"),
            Choice("host", "Host", "", {"": "every host"} | {host: host for host in sorted(hosts)}),
            Choice("at", "At (UTC)", f"{datetime.now(UTC):%Y-%m-%d %H:%M}"),
        ]
        title = "Mark an event on the histories"
        yield Action("Annotate", "POST", "decisions", {"subject": "annotation"}, fields, folded_under=title)


def _undoing(source: Source, one: Decision, label: str = "Undo") -> Iterator[Action]:
    if _may_decide(source, one.suites):
        yield Action(label, "POST", "decisions", {"subject": one.subject, "id": one.id, "undo": True})


def _may_decide(source: Source, suites: Iterable[str]) -> bool:
    return all(source.may_see(suite) and source.visitor.may("decide", suite) for suite in suites)


def _may_decide_any(source: Source) -> bool:
    return any(_may_decide(source, [suite]) for suite in stored_suites(source.results.warehouse))


def decide(source: Source, body: bytes) -> None:
    """Makes or undoes the decision that a form sent, if the visitor may on every suite that it bears on."""
    try:
        asked = _Request.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"{'.'.join(map(str, first['loc'])) or 'the request'}: {first['msg']}") from None
    Query(tuple((name, str(value)) for name, value in asked)).check()
    if not _may_decide(source, _suites_in(source, asked)):
        raise NotAllowed("Airflow doesn't allow you to edit the runs of every suite that this bears on")
    if not (asked.undo or asked.note.strip()):
        raise BadInput("give a note, so that whoever reads the history later knows why")
    warehouse, store, by = source.results.warehouse, source.results.store, source.visitor.name
    if asked.subject == "change":
        # A sick host's cause can reach into other suites.
        barred = frozenset(suite for suite in stored_suites(warehouse) if not _may_decide(source, [suite]))
        selection = source.results.select(replace(source.everything, hidden_suites=barred))
        if asked.undo:
            decisions.unaccept(selection, [asked.id])
        else:
            decisions.accept(selection, [asked.id], asked.note, all_cases=asked.all_cases, by=by)
    elif asked.subject != "annotation":
        note = None if asked.undo else asked.note
        decisions.exclude(warehouse, store, f"{asked.subject}_id", [asked.id], note, by)
    elif asked.undo:
        decisions.unannotate(warehouse, store, asked.id)
    else:
        if asked.host:
            source.results.checked(source.everything.narrowed(host=[asked.host]), may_be_empty=True)
        at = moment("at", asked.at or None) or datetime.now(UTC)
        decisions.annotate(warehouse, store, asked.note, asked.host or None, at, by)


def _suites_in(source: Source, asked: _Request) -> frozenset[str]:
    """Returns the suites that a request bears on. Raises NotFound if the visitor may see none of them."""
    if asked.subject == "annotation":
        return frozenset([""])
    if asked.subject != "change":
        suites = suites_of(source, asked.subject, asked.id)
    elif asked.undo:
        suites = _suites_accepted_with(source, asked.id)
    else:
        [answer] = decisions.find_by_id(source.results.select(source.everything), [asked.id])
        suites = frozenset([answer.suite or ""])
    if not suites - source.everything.hidden_suites:
        subject = "acceptance" if asked.subject == "change" else asked.subject
        raise NotFound(f"benchfleet has no {subject} {asked.id!r} that you may see")
    return suites


def _suites_accepted_with(source: Source, change_id: str) -> frozenset[str]:
    """Returns the suites of an acceptance, and of any other that has its cases, as Undo may take all back."""
    standing = list(acceptances(source))
    case_ids = {mark.case_id for one in standing if one.id == change_id for mark in one.marks}
    overlapping = (one for one in standing if any(mark.case_id in case_ids for mark in one.marks))
    return frozenset(suite for one in overlapping for suite in one.suites)
