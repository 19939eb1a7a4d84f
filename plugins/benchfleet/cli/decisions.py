"""`benchfleet exclude` and `benchfleet annotate`."""

from datetime import UTC, datetime
from typing import Annotated

import typer

from benchfleet.cli import options
from benchfleet.cli.terminal import say
from benchfleet.errors import BadInput


def exclude(
    campaigns: Annotated[
        list[str] | None, typer.Option("--campaign", metavar="ID", help="Or `latest`. Repeatable.")
    ] = None,
    trials: Annotated[list[str] | None, typer.Option("--trial", metavar="ID", help="Repeatable.")] = None,
    note: Annotated[str | None, typer.Option(metavar="TEXT", help="Why.")] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Let them count again.")] = False,
) -> None:
    """Keep trials out of every answer. Nothing is deleted."""
    from benchfleet.results import remarks
    from benchfleet.results.analysis import analyse

    if bool(campaigns) == bool(trials):
        raise BadInput("give either --campaign ID or --trial ID")
    if note is None and not undo:
        raise BadInput("give --note TEXT, so that whoever reads the history later knows why")
    selection = options.select(campaign=campaigns, trial_id=trials)
    [(field, ids)] = selection.wanted.values.items()
    rows = remarks.exclude(selection.warehouse, selection.store, field, ids, None if undo else note)
    for suite in {row.suite for row in rows}:
        analyse(selection.warehouse, selection.store, None, suite)
    count = f"{len(rows):,} trial{'' if len(rows) == 1 else 's'}"
    say(f"{'Took back the exclusion of' if undo else 'Excluded'} {', '.join(ids)}: {count}.")


def annotate(
    text: Annotated[
        str, typer.Argument(metavar="TEXT", help="What happened. With --undo, the annotation's id.")
    ],
    host: Annotated[str | None, typer.Option(help="By default it is about every host.")] = None,
    at: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="An ISO date or time, UTC unless it says. By default now."),
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Remove the annotation.")] = False,
) -> None:
    """Mark an event on the histories. It becomes a lead for the changes near it."""
    from benchfleet.results import remarks
    from benchfleet.results.analysis import analyse
    from benchfleet.results.filters import moment
    from benchfleet.settings import Settings
    from benchfleet.suite.files import read_fleet

    when = moment("--at", at) or datetime.now(UTC)
    is_in_fleet = host is None or host in read_fleet(Settings.from_env().include).all_hosts()
    selection = options.select(host=None if is_in_fleet else host)
    warehouse, store = selection.warehouse, selection.store
    if undo:
        say(f"Removed: {remarks.unannotate(warehouse, store, text).text}")
    else:
        made = remarks.annotate(warehouse, store, text, host, when)
        say(f"Noted for {host or 'every host'} at {made.at:%Y-%m-%d %H:%M} UTC. [{made.annotation_id}]")
    analyse(warehouse, store, None)
