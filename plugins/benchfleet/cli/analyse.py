"""The commands that analyse stored trials: `compare`, `changes`, `sick-hosts`, `vet`, `why` and `report`."""

from pathlib import Path
from typing import Annotated

import typer

from benchfleet.cli import options
from benchfleet.cli.terminal import Format, FormatOption, print_rows, say
from benchfleet.errors import BadInput
from benchfleet.settings import Settings

# MERGED compare:
# `benchfleet compare`.


def compare(
    by: Annotated[
        str, typer.Option(metavar="FIELD", help="framework, host, gpu, driver, campaign, a parameter…")
    ],
    baseline: Annotated[str | None, typer.Option(help="The value that the others are compared with.")] = None,
    metrics: options.Metrics = None,
    ignore: Annotated[list[str] | None, typer.Option(help="A field that need not match. Repeatable.")] = None,
    suites: options.Suites = None,
    jobs: options.Jobs = None,
    hosts: options.Hosts = None,
    campaigns: options.Campaigns = None,
    where: options.Where = None,
    since: options.Since = None,
    until: options.Until = None,
    fail_above_pct: options.FailAbove = None,
    allow_unjudged: options.AllowUnjudged = False,
    format: FormatOption = Format.TABLE,
) -> None:
    """Compare time, throughput, energy and cost by one field, like with like."""
    from benchfleet.results import rows
    from benchfleet.results.gates import comparison_gate

    options.check_gate_options(fail_above_pct, allow_unjudged)
    selection = options.select(
        suite=suites, job=jobs, host=hosts, campaign=campaigns, where=where, since=since, until=until
    )
    all_needed = bool(metrics) and fail_above_pct is not None
    found = selection.compare(by, metrics or (), baseline, ignore or (), all_needed)
    print_rows(*rows.comparisons(found, empty_columns=format in (Format.CSV, Format.JSON)), format)
    options.say_left_out(selection.trials)
    if fail_above_pct is not None:
        options.enforce(comparison_gate(found, fail_above_pct), allow_unjudged)


# MERGED changes:
# `benchfleet changes`, and `benchfleet accept`.

LeastPct = Annotated[float, typer.Option("--least-pct", help="Smaller steps are not changes.")]


def changes(
    metrics: options.Metrics = None,
    least_pct: LeastPct = 1.0,
    suites: options.Suites = None,
    jobs: options.Jobs = None,
    hosts: options.Hosts = None,
    campaigns: options.Campaigns = None,
    where: options.Where = None,
    since: options.Since = None,
    until: options.Until = None,
    fail_above_pct: options.FailAbove = None,
    allow_unjudged: options.AllowUnjudged = False,
    format: FormatOption = Format.TABLE,
) -> None:
    """List the steps in each case's speed, energy and failures, and whether one host moved or the fleet."""
    from benchfleet.results import rows
    from benchfleet.results.gates import change_gate, gaps_in_words
    from benchfleet.stats.history.gate import Threshold

    options.check_gate_options(fail_above_pct, allow_unjudged)
    selection = options.select(
        suite=suites, job=jobs, host=hosts, campaign=campaigns, where=where, since=since, until=until
    )
    if fail_above_pct:  # A step past the threshold must not be too small to count as a change.
        least_pct = min(least_pct, fail_above_pct)
    found = selection.every_change(metrics or (), least_pct)
    print_rows(*rows.changes(selection.shown(found)), format)
    options.say_left_out(selection.trials_on_shown_hosts())
    if fail_above_pct is None:
        options.say_unjudged(gaps_in_words(selection.coverage(metrics or (), all_needed=bool(metrics))))
    else:
        threshold = Threshold(fail_above_pct, least_pct, found, selection.accepted)
        cases = selection.coverage(metrics or (), threshold, all_needed=bool(metrics))
        options.enforce(change_gate(found, cases, fail_above_pct), allow_unjudged)


def accept(
    change_ids: Annotated[list[str], typer.Argument(help="From changes, sick-hosts or an alert.")],
    note: Annotated[str | None, typer.Option(help="Why, for whoever reads the store later.")] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Take the acceptance back.")] = False,
    all_cases: Annotated[
        bool, typer.Option("--all-cases", help="Also in the other cases that the pages show under its cause.")
    ] = False,
    least_pct: LeastPct = 1.0,
    suites: options.Suites = None,
    jobs: options.Jobs = None,
    hosts: options.Hosts = None,
    campaigns: options.Campaigns = None,
    where: options.Where = None,
    since: options.Since = None,
    until: options.Until = None,
) -> None:
    """Accept changes, and the metrics that moved with them: they no longer alert or fail a gate."""
    from benchfleet.results import decisions
    from benchfleet.results.analysis import analyse
    from benchfleet.results.messages import step_in_words
    from benchfleet.suite.base import case_name

    selection = options.select(
        suite=suites, job=jobs, host=hosts, campaign=campaigns, where=where, since=since, until=until
    )
    if undo:
        answers = decisions.unaccept(selection, change_ids, least_pct)
    else:
        answers = decisions.accept(selection, change_ids, note, least_pct, all_cases)
    done = "No longer accepted" if undo else "Accepted"
    lines: dict[tuple[str, str, str, int], str] = {}
    for row in answers:
        place = "the fleet" if row.mark.scope == "fleet" else row.host or "its host"
        lines.setdefault(
            (row.history_id, place, row.metric, row.first_at.toordinal()),  # The fleet's has many rows.
            f"{done}: {case_name(row.suite, row.job, row.parameters, row.tuning)} "
            f"on {place}, {row.metric} {step_in_words(row)} "
            f"from {row.first_at:%Y-%m-%d}.",
        )
    say("\n".join(lines.values()))
    for suite in {row.suite for row in answers}:
        analyse(selection.warehouse, selection.store, None, suite)


# MERGED sick_hosts:
# `benchfleet sick-hosts`.


def sick_hosts(
    least_pct: Annotated[float, typer.Option(help="How much slower or hungrier, beyond its peers.")] = 3.0,
    least_c: Annotated[float, typer.Option(help="How many degrees hotter, beyond its peers.")] = 5.0,
    suites: options.Suites = None,
    jobs: options.Jobs = None,
    hosts: options.Hosts = None,
    campaigns: options.Campaigns = None,
    where: options.Where = None,
    since: options.Since = None,
    until: options.Until = None,
    fail: Annotated[
        bool, typer.Option("--fail", help="Exit 1 if any host is sick, or can't be judged.")
    ] = False,
    allow_unjudged: options.AllowUnjudged = False,
    format: FormatOption = Format.TABLE,
) -> None:
    """List the hosts and GPUs that have begun to throttle or fail, or got slower, hotter or hungrier."""
    from benchfleet.results import rows

    if allow_unjudged and not fail:
        raise BadInput("--allow-unjudged is for a gate; give --fail too")
    selection = options.select(
        suite=suites, job=jobs, host=hosts, campaign=campaigns, where=where, since=since, until=until
    )
    found = selection.sick_hosts(least_pct, least_c)
    print_rows(*rows.sick_hosts(found), format)
    options.say_left_out(selection.trials_on_shown_hosts())
    judgement = selection.sick_host_gate(found)
    if fail:
        options.enforce(judgement, allow_unjudged)
    else:
        options.say_unjudged(judgement.unjudged)


# MERGED vet:
# `benchfleet vet`.


def vet(
    metrics: options.Metrics = None,
    suites: options.Suites = None,
    jobs: options.Jobs = None,
    hosts: options.Hosts = None,
    campaigns: options.Campaigns = None,
    where: options.Where = None,
    since: options.Since = None,
    until: options.Until = None,
    fail: Annotated[
        bool, typer.Option("--fail", help="Exit 1 if any is slow, has bad memory, or can't be judged.")
    ] = False,
    allow_unjudged: options.AllowUnjudged = False,
    format: FormatOption = Format.TABLE,
) -> None:
    """Judge each host, node and GPU against its peers or a reference, from its stored trials."""
    from benchfleet.results.messages import listed
    from benchfleet.results.vetting import read_references, vetting

    if allow_unjudged and not fail:
        raise BadInput("--allow-unjudged is for a gate; give --fail too")
    selection = options.select(
        suite=suites, job=jobs, host=hosts, campaign=campaigns, where=where, since=since, until=until
    )
    found = vetting(selection, read_references(Settings.from_env().include), metrics or ())
    print_rows(*found.rows(), format)
    options.say_left_out(selection.trials_on_shown_hosts())
    if faults := found.faults_in_words():
        say(listed("GPUs that report a fault", faults, "see the column `faults`"))
    if fail:
        options.enforce(found.gate(), allow_unjudged)


# MERGED why:
# `benchfleet why`.


def why(
    before: Annotated[str, typer.Argument(metavar="A", help="A trial's id or folder, or a change's id.")],
    after: Annotated[str | None, typer.Argument(metavar="[B]", help="The trial to explain.")] = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Rank what explains the difference between two trials, or a change."""
    from benchfleet.results.filters import Filter
    from benchfleet.results.results import Results
    from benchfleet.results.why import COLUMNS, TrialEvidence, explain, sides_of_change

    def side(name: str) -> TrialEvidence:
        return (
            TrialEvidence.in_folder(Path(name))
            if Path(name).is_dir()
            else TrialEvidence.in_warehouse(Results(), name)
        )

    explanation = explain(
        *(sides_of_change(Results(), before, Filter()) if after is None else map(side, (before, after)))
    )
    say(explanation.summary)
    print_rows(COLUMNS, explanation.rows, format)
    for missing in explanation.missing:
        say(missing)


# MERGED report:
# `benchfleet report`.


def report(
    out: Annotated[Path, typer.Option(metavar="FILE.html", dir_okay=False, help="The file to write.")],
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD", help="Compare by this, instead of by what varies. Repeatable."),
    ] = None,
    suites: options.Suites = None,
    jobs: options.Jobs = None,
    hosts: options.Hosts = None,
    campaigns: options.Campaigns = None,
    where: options.Where = None,
    since: options.Since = None,
    until: options.Until = None,
) -> None:
    """Write the results pages as one self-contained file."""
    from benchfleet.web.report import report_html
    from benchfleet.web.source import Query, Source

    named = {"suite": suites, "job": jobs, "host": hosts, "campaign": campaigns, "where": where}
    pairs = [(name, value) for name, values in named.items() for value in values or ()]
    pairs += [(name, value) for name, value in (("since", since), ("until", until)) if value]
    content, left_out = report_html(Source.of(Settings.from_env()), Query(tuple(pairs)), by or ())
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(content, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"--out: {out} can't be written: {error.strerror}") from None
    say(f"Wrote {out} ({len(content.encode()) / 1e6:.1f} MB).")
    for part in left_out:
        say(f"Left out: {part}.")
