"""The options that several commands share: the filters that choose trials, and the gates."""

import functools
import math
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Annotated, Any

import typer

from benchfleet.cli.terminal import say
from benchfleet.errors import BadInput, BenchfleetError

if TYPE_CHECKING:
    import pandas as pd

    from benchfleet.results.messages import Gate
    from benchfleet.results.selection import Selection


_FILTERS_PANEL = "Filters (repeat one to allow several values)"
_FILTERS = {
    "suite": "Only trials of this suite.",
    "job": "Only trials of this job.",
    "host": "Only trials on this host.",
    "campaign": "Only trials of this campaign: its id, or `latest`.",
    "where": "Only trials with this value in a parameter or a column of `results`.",
    "since": "From this ISO date or time, in UTC unless it has an offset.",
    "until": "Up to and including this ISO date or time.",
}
Filters = dict[str, Any]
"""The filter options' values, by the names that `Filter.of` takes."""
Metrics = Annotated[
    list[str] | None,
    typer.Option(
        "--metric",
        help="A column of `results` or a job's own metric, in place of the usual ones. Repeatable.",
    ),
]
FailAbove = Annotated[
    float | None,
    typer.Option(
        "--fail-above-pct", help="Exit 1 if anything is worse by more than this, or can't be judged."
    ),
]
LeastPct = Annotated[float, typer.Option("--least-pct", help="The smallest step that counts as a change.")]
AllowUnjudged = Annotated[
    bool, typer.Option("--allow-unjudged", help="Let the gate pass when only some cases can be judged.")
]


def with_filters(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the filter options. Their values reach it together, as its first argument."""

    @functools.wraps(command)
    def filtered(*arguments: Any, **options: Any) -> None:
        filters = {name: options.pop(name, None) for name in _FILTERS}
        command(filters, *arguments, **options)

    # Typer takes a command's options from its signature.
    _, *parameters = signature(command).parameters.values()
    for name, words in _FILTERS.items():
        metavar = "FIELD=VALUE" if name == "where" else None
        option = typer.Option(f"--{name}", metavar=metavar, help=words, rich_help_panel=_FILTERS_PANEL)
        is_time = name in ("since", "until")
        annotation = Annotated[str | None, option] if is_time else Annotated[list[str] | None, option]
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    filtered.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return filtered


def select(filters: Filters, may_be_empty: bool = False) -> "Selection":
    """Returns the trials that the filters choose. Raises BadInput for a value that no trial has.

    Unless the selection `may_be_empty`, it also raises if every trial that matches was excluded.
    """
    from benchfleet.results.filters import Filter
    from benchfleet.results.results import Results

    chosen, results = Filter.of(**filters), Results()
    return results.select(results.checked(chosen, may_be_empty))


def say_left_out(trials: "pd.DataFrame") -> None:
    """Says how many trials were read, and how many of them no analysis uses."""
    from benchfleet.stats.trials import count_left_out

    counts = count_left_out(trials)
    say(
        f"Read {len(trials):,} trials. Left out: {counts.failed:,} that did not succeed, "
        f"{counts.rejected:,} rejected, {counts.suspect:,} suspect."
    )


def check_allow_unjudged(allow_unjudged: bool, is_gate: bool, gate_option: str) -> None:
    """Raises BadInput for `--allow-unjudged` without the option that makes the command a gate."""
    if allow_unjudged and not is_gate:
        raise BadInput(f"--allow-unjudged is for a gate; give {gate_option} too")


def check_gate_options(fail_above_pct: float | None, allow_unjudged: bool) -> None:
    """Raises BadInput unless the options make a gate with a threshold, or no gate at all."""
    check_allow_unjudged(allow_unjudged, fail_above_pct is not None, "--fail-above-pct")
    if fail_above_pct is not None and not 0 <= fail_above_pct < math.inf:
        raise BadInput(f"--fail-above-pct is {fail_above_pct}; give a percentage of 0 or more")


def say_unjudged(lines: list[str]) -> None:
    """Lists the cases that could not be judged, if there are any."""
    from benchfleet.results.messages import listed

    if lines:
        say(listed("Could not be judged", lines, "filter to see them"))


def enforce(gate: "Gate", allow_unjudged: bool) -> None:
    """Says that the gate passed, or raises BenchfleetError with why it failed."""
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
