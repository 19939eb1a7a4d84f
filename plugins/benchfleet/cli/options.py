"""The options that several commands share: the filters that choose trials, and the gates."""

import math
from typing import TYPE_CHECKING, Annotated

import typer

from benchfleet.cli.terminal import say
from benchfleet.errors import BadInput, BenchfleetError

if TYPE_CHECKING:
    import pandas as pd

    from benchfleet.results.gates import Gate
    from benchfleet.results.selection import Selection


# MERGED filters:
# The options that choose trials, and the notes on those that were left out.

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


# MERGED gate:
# The options and the ending of a command that gates a release.

FailAbove = Annotated[
    float | None,
    typer.Option(
        "--fail-above-pct", help="Exit 1 if anything is worse by more than this, or can't be judged."
    ),
]
AllowUnjudged = Annotated[
    bool, typer.Option("--allow-unjudged", help="Let the gate pass when only some cases can be judged.")
]


def check_gate_options(fail_above_pct: float | None, allow_unjudged: bool) -> None:
    if fail_above_pct is None and allow_unjudged:
        raise BadInput("--allow-unjudged is for a gate; give --fail-above-pct too")
    if fail_above_pct is not None and not 0 <= fail_above_pct < math.inf:
        raise BadInput(f"--fail-above-pct is {fail_above_pct}; give a percentage of 0 or more")


def say_unjudged(lines: list[str]) -> None:
    from benchfleet.results.messages import listed

    if lines:
        say(listed("Could not be judged", lines, "filter to see them"))


def enforce(gate: "Gate", allow_unjudged: bool) -> None:
    from benchfleet.results.messages import listed

    say_unjudged(gate.unjudged)
    if gate.passes(allow_unjudged):
        say(f"The gate passed: {gate.judged:,} judged, {len(gate.unjudged):,} not.")
    elif gate.failures:
        raise BenchfleetError(listed("the gate failed", gate.failures, "filter to see them"))
    elif not gate.judged:
        raise BenchfleetError("the gate failed: nothing could be judged")
    else:
        raise BenchfleetError(
            f"the gate failed: {len(gate.unjudged):,} could not be judged; "
            "run more trials, filter them out, or give --allow-unjudged"
        )
