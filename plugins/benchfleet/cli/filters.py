"""The options that choose trials, and the notes on those that were left out."""

from typing import TYPE_CHECKING, Annotated

import typer

from benchfleet.cli.rows import say

if TYPE_CHECKING:
    import pandas as pd

    from benchfleet.results.selection import Selection

_PANEL = "Filters (repeat one to allow several values)"
Suites = Annotated[list[str] | None, typer.Option("--suite", help="Only this suite.", rich_help_panel=_PANEL)]
Jobs = Annotated[list[str] | None, typer.Option("--job", help="Only this job.", rich_help_panel=_PANEL)]
Hosts = Annotated[list[str] | None, typer.Option("--host", help="Only this host.", rich_help_panel=_PANEL)]
Campaigns = Annotated[
    list[str] | None,
    typer.Option("--campaign", help="Only this campaign, or `latest`.", rich_help_panel=_PANEL),
]
Where = Annotated[
    list[str] | None,
    typer.Option(
        "--where",
        metavar="FIELD=VALUE",
        help="Any column of results, or a parameter.",
        rich_help_panel=_PANEL,
    ),
]
Since = Annotated[
    str | None,
    typer.Option("--since", help="From this ISO date or time. UTC unless it says.", rich_help_panel=_PANEL),
]
Until = Annotated[
    str | None, typer.Option("--until", help="Up to and including this one.", rich_help_panel=_PANEL)
]
Metrics = Annotated[
    list[str] | None,
    typer.Option("--metric", help="A column of results, instead of the usual ones. Repeatable."),
]


def select(**filters: list[str] | str | None) -> "Selection":
    from benchfleet.results.filters import Filter
    from benchfleet.results.results import Results

    wanted, results = Filter.of(**filters), Results()
    return results.select(results.checked(wanted))


def say_left_out(results: "pd.DataFrame") -> None:
    from benchfleet.stats.trials import count_left_out

    counts = count_left_out(results)
    say(
        f"Read {len(results):,} trials. Left out: {counts.failed:,} that did not succeed, "
        f"{counts.rejected:,} rejected, {counts.suspect:,} suspect."
    )
