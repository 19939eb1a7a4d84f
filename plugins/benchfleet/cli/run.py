"""The commands that start a campaign: `run`, `ab` and `bisect`."""

import shlex
from typing import TYPE_CHECKING, Annotated, Any

import typer

from benchfleet.cli.plan import (
    HostOption,
    JobOption,
    RepetitionsOption,
    SeedOption,
    SetOption,
    SuiteArgument,
    checked,
)
from benchfleet.cli.terminal import Format, FormatOption, print_rows, say
from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.settings import Settings

if TYPE_CHECKING:
    from benchfleet.cli.running import RunResult


_ALLOWED_WITH_RESUME = ("resume", "allow_changed", "max_trials", "time_budget_s")
MetricOption = Annotated[
    str | None,
    typer.Option(help="The metric to judge. By default throughput, or else step time or duration."),
]
OneHost = Annotated[
    str | None, typer.Option("--host", help="The host to run on. By default the suite's first that is open.")
]
WhereOption = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="Only cases with this parameter. Repeatable.")
]
TimeBudget = Annotated[
    float | None, typer.Option(help="The longest that it may run, in place of the suite's budget.")
]
NoteOption = Annotated[str | None, typer.Option(help="A note to store with every trial.")]
ResumeOption = Annotated[
    str | None,
    typer.Option(metavar="CAMPAIGN", help="Goes on with this experiment, perhaps with a larger budget."),
]


def run(
    suite: SuiteArgument,
    assignments: SetOption = None,
    repetitions: RepetitionsOption = None,
    jobs: JobOption = None,
    hosts: HostOption = None,
    seed: SeedOption = None,
    note: NoteOption = None,
    resume: Annotated[
        str | None,
        typer.Option(
            metavar="CAMPAIGN", help="Goes on with this campaign: its id, its run's id or `latest`."
        ),
    ] = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Run a campaign through Airflow: the embedded one, unless BENCHFLEET_AIRFLOW_URL names another."""
    from benchfleet.cli.running import print_summary, say_comparison, through_airflow
    from benchfleet.results.migrate import open_warehouse
    from benchfleet.results.results import Results
    from benchfleet.store.raw import Store

    fields = {
        "repetitions": repetitions,
        "jobs": jobs,
        "hosts": hosts,
        "seed": seed,
        "note": note,
        "resume": resume,
    }
    settings, path, config, campaign = checked(suite, assignments, **fields)
    result = through_airflow(settings, path, campaign, config)
    if result.campaign and result.has_warehouse:
        results = Results.of(open_warehouse(settings), Store.of(settings))
        print_summary(results.warehouse, result.campaign.id, format)
        if (by := result.campaign.suite.compare_by) and not result.problem:
            say_comparison(results, result.campaign.id, by)
    elif result.campaign:
        say(f"Campaign {result.campaign.id} has ended. Set BENCHFLEET_WAREHOUSE to see its results here.")
    if result.answer and not result.problem:
        say(result.answer.summary)
    result.exit_on_failure(f"run {suite}")


def ab(
    suite: SuiteArgument,
    vary: Annotated[
        str | None,
        typer.Option(metavar="NAME=A,B", help="The variable and its two values. A is the baseline."),
    ] = None,
    metric: MetricOption = None,
    fail_above_pct: Annotated[
        float | None, typer.Option(help="How much worse B may be. 2 by default.")
    ] = None,
    allow_changed: Annotated[
        bool,
        typer.Option("--allow-changed", help="B's code is meant to do other work or learn something else."),
    ] = False,
    max_trials: Annotated[
        int | None,
        typer.Option(
            help="The most trials of a case, with both sides and warm-up: 10 to 1,000. 60 by default."
        ),
    ] = None,
    time_budget_s: TimeBudget = None,
    assignments: SetOption = None,
    jobs: JobOption = None,
    where: WhereOption = None,
    host: OneHost = None,
    seed: SeedOption = None,
    note: NoteOption = None,
    resume: ResumeOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Tell whether B does the same work as A, learns the same and is no worse. Exits 0 if B passes."""
    from benchfleet.campaign.experiments.ab import COMPARISON_ROWS
    from benchfleet.cli import briefs
    from benchfleet.results.messages import ab_comment
    from benchfleet.results.rows import comparisons

    if (vary is None) == (resume is None):
        raise BadInput("give either --vary NAME=A,B or --resume CAMPAIGN")
    asked: dict[str, Any] = {"vary": vary, "metric": metric, "fail_above_pct": fail_above_pct, "where": where}
    asked |= {
        "max_trials": max_trials,
        "time_budget_s": time_budget_s,
        "allow_changed": allow_changed or None,
    }
    result = run_experiment(
        "ab", suite, assignments, asked, host, jobs=jobs, seed=seed, note=note, resume=resume
    )
    if answer := result.answer:
        rows = COMPARISON_ROWS.validate_python(answer.rows)
        if format is Format.MARKDOWN:
            print(ab_comment(answer, rows))
        else:
            print_rows(
                *comparisons(rows, "learning", "learning_reason", "work_difference"), format, briefs.ab
            )
    exit_with_answer(result, "ab", suite)


def bisect(
    suite: Annotated[str, typer.Argument(metavar="SUITE|CHANGE_ID", help="A suite, or a change's id.")],
    vary: Annotated[
        str | None,
        typer.Option(metavar="NAME=V1,V2,…", help="A variable and its values, from good to bad."),
    ] = None,
    resource: Annotated[
        str | None, typer.Option(metavar="NAME", help="The suite's repository to bisect.")
    ] = None,
    good: Annotated[str | None, typer.Option(metavar="REV", help="A revision from before the step.")] = None,
    bad: Annotated[str | None, typer.Option(metavar="REV", help="A revision from after the step.")] = None,
    metric: MetricOption = None,
    confidence_pct: Annotated[
        float | None, typer.Option(help="Stops once an answer is this likely: above 50. 97 by default.")
    ] = None,
    max_trials: Annotated[
        int | None, typer.Option(help="The most trials to run: 10 to 1,000. 150 by default.")
    ] = None,
    time_budget_s: TimeBudget = None,
    assignments: SetOption = None,
    jobs: JobOption = None,
    where: WhereOption = None,
    host: OneHost = None,
    note: NoteOption = None,
    resume: ResumeOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Find the commit or the version that brought a step in a metric, however noisy the trials are."""
    from benchfleet.cli import briefs

    asked: dict[str, Any] = {"resource": resource, "good": good, "bad": bad, "metric": metric, "where": where}
    asked |= {"confidence_pct": confidence_pct, "max_trials": max_trials, "time_budget_s": time_budget_s}
    if vary is not None:
        if not vary.strip():
            raise BadInput("--vary is empty; write it as NAME=V1,V2,…")
        asked["bisect_vary"] = vary
    elif not (good or bad or resume):
        if assignments or jobs or where or host:
            raise BadInput(
                "a change has its own case and host; to choose them, give a suite and what to bisect"
            )
        suite, asked["change"] = _suite_of(suite), suite
    elif not (resume or (resource and good and bad)):
        raise BadInput("give --resource, --good and --bad together")
    result = run_experiment("bisect", suite, assignments, asked, host, jobs=jobs, note=note, resume=resume)
    if result.answer:
        columns = ["value" if "value" in result.answer.rows[0] else "commit", "probability", "trials"]
        rows = ([row[name] for name in columns] for row in result.answer.rows)
        print_rows(columns, rows, format, briefs.bisected_side)
    exit_with_answer(result, "bisect", suite)


def _suite_of(change_id: str) -> str:
    """Returns the path of the suite that has this change."""
    from benchfleet.campaign.last_good_parse import LastGoodParse
    from benchfleet.results.decisions import find_by_id
    from benchfleet.results.filters import Filter
    from benchfleet.results.results import Results
    from benchfleet.suite.files import suite_files

    if len(change_id) != 12 or set(change_id) - set("0123456789abcdef"):
        raise BadInput(f"{change_id!r} is not a change's id; with a suite, give --vary, or --good and --bad")
    [change] = find_by_id(Results().select(Filter()), [change_id])
    settings = Settings.from_env()
    for file in LastGoodParse.load(settings).read_suites(suite_files(settings.include)):
        if file.name == change.suite:
            return str(file.path)
    raise BadInput(f"change {change_id} is in the suite {change.suite}, which this project doesn't have")


def run_experiment(
    command: str,
    suite: str,
    assignments: list[str] | None,
    asked: dict[str, Any],
    host: str | None,
    **fields: Any,
) -> "RunResult":
    """Runs through Airflow the experiment that a command asks for, or resumes it."""
    from benchfleet.airflow.client import AirflowApi
    from benchfleet.campaign.planning import check_revisions
    from benchfleet.cli.running import through_airflow
    from benchfleet.suite.experiment import as_form

    given = {**asked, **fields, "set": assignments, "host": host}
    fixed = [name for name, value in given.items() if value is not None and name not in _ALLOWED_WITH_RESUME]
    if fields["resume"] and fixed:
        raise BadInput(f"--resume keeps the experiment's {', '.join(fixed)}; only its budgets can change")
    settings, path, config, campaign = checked(
        suite, assignments, hosts=host and [host], **fields, **as_form(**asked)
    )
    if campaign.experiment is None or campaign.experiment.kind.replace("confirm", "ab") != command:
        raise BadInput(f"{campaign.id} was not started by `{command}`; resume it with `benchfleet run`")
    # Another Airflow may reach a repository that this machine can't.
    if not (fields["resume"] or AirflowApi.configured()):
        check_revisions(settings, campaign)
    return through_airflow(settings, path, campaign, config)


def exit_with_answer(result: "RunResult", command: str, suite: str) -> None:
    """Exits as an experiment's answer demands, and says how to go on with one that has none yet."""
    answer, again = result.answer, f"{command} {shlex.quote(suite)}"
    if answer and answer.remedy and result.problem:
        resume = f"benchfleet {again} --resume {answer.campaign_id}"
        more = answer.remedy == "more_trials"
        result.problem += (
            f"\nTo run more trials: {resume} --max-trials N" if more else f"\nTo go on: {resume}"
        )
    if answer and answer.outcome == "changed" and result.problem:
        result.problem += (
            f"\nIf it is meant: benchfleet {again} --resume {answer.campaign_id} --allow-changed"
        )
    result.exit_on_failure(again)
    # Someone can mark a run as a success in Airflow.
    if answer is None or answer.outcome == "undecided":
        raise BenchfleetError(answer.summary if answer else "the run ended without an answer")
    say(answer.summary)
    if not answer.is_success:
        raise typer.Exit(1)
