"""The commands that record what people decide: `accept`, `exclude` and `annotate`."""

from datetime import UTC, datetime
from typing import Annotated

import typer

from benchfleet.cli import options
from benchfleet.cli.terminal import say
from benchfleet.errors import BadInput


@options.with_filters
def accept(
    filters: options.Filters,
    change_ids: Annotated[list[str], typer.Argument(help="Ids from `changes`, `sick-hosts` or an alert.")],
    note: Annotated[str | None, typer.Option(help="The reason, for whoever reads the history later.")] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Take the acceptance back.")] = False,
    all_cases: Annotated[
        bool, typer.Option("--all-cases", help="Also accept the other cases that have the same cause.")
    ] = False,
    least_pct: options.LeastPct = 1.0,
) -> None:
    """Accept changes, and the metrics that moved with them: they no longer alert or fail a gate."""
    from benchfleet.results import decisions
    from benchfleet.results.messages import step_in_words
    from benchfleet.suite.base import case_name

    selection = options.select(filters)
    if undo:
        answers = decisions.unaccept(selection, change_ids, least_pct)
    else:
        answers = decisions.accept(selection, change_ids, note, least_pct, all_cases)
    done = "No longer accepted" if undo else "Accepted"
    lines: dict[tuple[str, str, str, int], str] = {}
    for row in answers:
        place = "the fleet" if row.mark.scope == "fleet" else row.host or "its host"
        lines.setdefault(
            (row.history_id, place, row.metric, row.first_at.toordinal()),  # Once for all the fleet's hosts.
            f"{done}: {case_name(row.suite, row.job, row.parameters, row.tuning)} "
            f"on {place}, {row.metric} {step_in_words(row)} "
            f"from {row.first_at:%Y-%m-%d}.",
        )
    say("\n".join(lines.values()))


def exclude(
    campaigns: Annotated[
        list[str] | None,
        typer.Option("--campaign", metavar="ID", help="A campaign to exclude, or `latest`. Repeatable."),
    ] = None,
    trials: Annotated[
        list[str] | None, typer.Option("--trial", metavar="ID", help="A trial to exclude. Repeatable.")
    ] = None,
    note: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The reason. Required, except with --undo.")
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Let them count again.")] = False,
) -> None:
    """Keep trials out of every answer. Nothing is deleted."""
    from benchfleet.results import decisions

    if bool(campaigns) == bool(trials):
        raise BadInput("give either --campaign ID or --trial ID")
    if note is None and not undo:
        raise BadInput("give --note TEXT, so that whoever reads the history later knows why")
    selection = options.select({"campaign": campaigns, "trial_id": trials}, may_be_empty=True)
    [(field, ids)] = selection.wanted.values.items()
    count = decisions.exclude(selection.warehouse, selection.store, field, ids, None if undo else note)
    done = "Took back the exclusion of" if undo else "Excluded"
    say(f"{done} {', '.join(ids)}: {count:,} trial{'s' * (count != 1)}.")


def annotate(
    text: Annotated[
        str, typer.Argument(metavar="TEXT", help="What happened. With --undo, the annotation's id.")
    ],
    host: Annotated[
        str | None, typer.Option(help="The host that it is about. By default, every host.")
    ] = None,
    at: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="When it happened: an ISO date or time, by default in UTC. By default, now."
        ),
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Remove the annotation.")] = False,
) -> None:
    """Mark an event on the histories. It becomes a lead for the changes near it."""
    from benchfleet.results import decisions
    from benchfleet.results.filters import moment
    from benchfleet.settings import Settings
    from benchfleet.suite.files import read_fleet

    when = moment("--at", at) or datetime.now(UTC)
    is_in_fleet = host is None or host in read_fleet(Settings.from_env().include).all_hosts()
    selection = options.select({"host": None if is_in_fleet else host}, may_be_empty=True)
    warehouse, store = selection.warehouse, selection.store
    if undo:
        say(f"Removed: {decisions.unannotate(warehouse, store, text).text}")
    else:
        made = decisions.annotate(warehouse, store, text, host, when)
        say(f"Noted for {host or 'every host'} at {made.at:%Y-%m-%d %H:%M} UTC. [{made.annotation_id}]")
