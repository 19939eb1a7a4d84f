"""The commands that analyse stored trials: `compare`, `changes`, `sick-hosts`, `vet`, `why` and `report`."""

from pathlib import Path
from typing import Annotated

import typer

from benchfleet.cli import options
from benchfleet.cli.terminal import Format, FormatOption, print_rows, say
from benchfleet.errors import BadInput, located
from benchfleet.settings import Settings


@options.with_filters
def compare(
    filters: options.Filters,
    by: Annotated[
        str,
        typer.Option(
            metavar="FIELD", help="What to compare by: a parameter, framework, host, gpu, driver, campaign…"
        ),
    ],
    baseline: Annotated[str | None, typer.Option(help="The value that the others are compared with.")] = None,
    metrics: options.Metrics = None,
    ignore: Annotated[
        list[str] | None, typer.Option(help="A field in which the sides may differ. Repeatable.")
    ] = None,
    fail_above_pct: options.FailAbove = None,
    allow_unjudged: options.AllowUnjudged = False,
    format: FormatOption = Format.TABLE,
) -> None:
    """Compare time, throughput, energy and cost by one field, like with like."""
    from benchfleet.cli import briefs
    from benchfleet.results import rows
    from benchfleet.results.messages import comparison_gate

    options.check_gate_options(fail_above_pct, allow_unjudged)
    selection = options.select(filters)
    all_needed = bool(metrics) and fail_above_pct is not None
    comparisons = selection.compare(by, metrics or (), baseline, ignore or (), all_needed)
    print_rows(*rows.comparisons(comparisons), format, briefs.comparison)
    options.say_left_out(selection.trials)
    if fail_above_pct is not None:
        options.enforce(comparison_gate(comparisons, fail_above_pct), allow_unjudged)


@options.with_filters
def changes(
    filters: options.Filters,
    metrics: options.Metrics = None,
    least_pct: options.LeastPct = 1.0,
    fail_above_pct: options.FailAbove = None,
    allow_unjudged: options.AllowUnjudged = False,
    format: FormatOption = Format.TABLE,
) -> None:
    """List the steps in each case's speed, energy and failures, and whether one host moved or the fleet."""
    from benchfleet.cli import briefs
    from benchfleet.results import rows

    options.check_gate_options(fail_above_pct, allow_unjudged)
    selection = options.select(filters)
    shown, gate = selection.judge_changes(metrics or (), least_pct, fail_above_pct)
    print_rows(*rows.changes(shown), format, briefs.change)
    options.say_left_out(selection.trials_on_shown_hosts())
    if fail_above_pct is None:
        options.say_unjudged(gate.unjudged)
    else:
        options.enforce(gate, allow_unjudged)


@options.with_filters
def sick_hosts(
    filters: options.Filters,
    least_pct: Annotated[
        float, typer.Option(help="How much more time or energy, beyond its peers, makes a host sick.")
    ] = 3.0,
    least_c: Annotated[
        float, typer.Option(help="How many degrees more, beyond its peers, make a host sick.")
    ] = 5.0,
    fail: Annotated[
        bool, typer.Option("--fail", help="Exit 1 if any host is sick, or can't be judged.")
    ] = False,
    allow_unjudged: options.AllowUnjudged = False,
    format: FormatOption = Format.TABLE,
) -> None:
    """List the hosts and GPUs that have begun to throttle or fail, or got slower, hotter or hungrier."""
    from benchfleet.cli import briefs
    from benchfleet.results import rows
    from benchfleet.suite.files import read_fleet

    options.check_allow_unjudged(allow_unjudged, fail, "--fail")
    selection = options.select(filters)
    hosts = read_fleet(Settings.from_env().include).hosts if fail else {}
    sick, gate = selection.judge_hosts(least_pct, least_c, [name for name in hosts if hosts[name].drained])
    print_rows(*rows.sick_hosts(sick), format, briefs.sick_host)
    options.say_left_out(selection.trials_on_shown_hosts())
    if fail:
        options.enforce(gate, allow_unjudged)
    else:
        options.say_unjudged(gate.unjudged)


@options.with_filters
def vet(
    filters: options.Filters,
    metrics: options.Metrics = None,
    fail: Annotated[
        bool,
        typer.Option("--fail", help="Exit 1 if any machine is slow, has bad memory, or can't be judged."),
    ] = False,
    allow_unjudged: options.AllowUnjudged = False,
    format: FormatOption = Format.TABLE,
) -> None:
    """Judge each host, node and GPU against its peers or a reference, from its stored trials."""
    from benchfleet.cli import briefs
    from benchfleet.results.messages import listed
    from benchfleet.results.vetting import read_references, vetting

    options.check_allow_unjudged(allow_unjudged, fail, "--fail")
    selection = options.select(filters)
    vetted = vetting(selection, read_references(Settings.from_env().include), metrics or ())
    print_rows(*vetted.rows(), format, briefs.vetted)
    options.say_left_out(selection.trials_on_shown_hosts())
    if faults := vetted.faults_in_words():
        say(listed("GPUs that report a fault", faults, "see `faults` with --format csv"))
    if fail:
        options.enforce(vetted.gate(), allow_unjudged)


def why(
    before: Annotated[str, typer.Argument(metavar="A", help="A trial's id or folder, or a change's id.")],
    after: Annotated[str | None, typer.Argument(metavar="[B]", help="The trial to hold against A.")] = None,
    metric: Annotated[
        str | None, typer.Option(help="The metric to explain. By default the one that changed.")
    ] = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Say where one trial's step goes, or what explains the difference between two, or a change."""
    from benchfleet.cli import briefs
    from benchfleet.results.filters import Filter
    from benchfleet.results.results import Results
    from benchfleet.results.why import COLUMNS, TrialEvidence, explain, sides_of_change
    from benchfleet.results.why_one import explain_step, is_trial

    def evidence(name: str) -> TrialEvidence:
        if Path(name).is_dir():
            return TrialEvidence.in_folder(Path(name))
        return TrialEvidence.in_warehouse(Results(), name)

    brief = briefs.cause
    if after is not None:
        explanation = explain(evidence(before), evidence(after), metric)
    elif not (Path(before).is_dir() or is_trial(Results(), before)):
        with located(f"{before} is no trial or folder, so it is read as a change"):
            sides = sides_of_change(Results(), before, Filter())
        explanation = explain(*sides, metric)
    elif metric:
        raise BadInput("--metric: one trial has no change to explain; give a second trial, or no metric")
    else:
        explanation, brief = explain_step(evidence(before)), briefs.step_part
    say(explanation.summary)
    print_rows(COLUMNS, explanation.rows, format, brief)
    for missing in explanation.missing:
        say(missing)


@options.with_filters
def report(
    filters: options.Filters,
    out: Annotated[Path, typer.Option(metavar="FILE.html", dir_okay=False, help="The file to write.")] = Path(
        "report.html"
    ),
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD", help="Compare by this, instead of by what varies. Repeatable."),
    ] = None,
    baseline: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=VALUE", help="What the suite's tables compare with. Repeatable."),
    ] = None,
) -> None:
    """Write the results pages as one self-contained file, which opens with the tables of `--suite`."""
    from benchfleet.results.filters import several
    from benchfleet.web.report import report_html
    from benchfleet.web.source import Query, Source

    pairs = [(name, value) for name, values in filters.items() for value in several(values) if value]
    content, left_out = report_html(
        Source.of(Settings.from_env()), Query(tuple(pairs)), by or (), baseline or ()
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(content, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"--out: {out} can't be written: {error.strerror}") from None
    say(f"Wrote {out} ({len(content.encode()) / 1e6:.1f} MB).")
    for part in left_out:
        say(f"Left out: {part}.")
