"""`benchfleet tune`, for a command or for a suite."""

import shutil
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from benchfleet.cli.plan import JobOption, SetOption
from benchfleet.cli.run import OneHost, ResumeOption, WhereOption, exit_with_answer, run_experiment
from benchfleet.cli.terminal import Format, FormatOption, on_interrupt, print_rows, printable, quantity, say
from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.settings import Settings

if TYPE_CHECKING:
    from benchfleet.schema.measurement import Measurement
    from benchfleet.schema.outcome import Answer
    from benchfleet.suite.campaign import Trial


def tune(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="SUITE | -- COMMAND...", help="A suite, or with --out a command to run."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For a command: the folder of its trials. Give it again to resume."),
    ] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=V1,V2,…",
            help="Values to try too, today's first. In a command, {NAME} stands for them. Repeatable.",
        ),
    ] = None,
    metric: Annotated[
        str | None, typer.Option(help="`speed`, which is the default, `energy`, `cost` or a metric's name.")
    ] = None,
    time_budget_s: Annotated[
        float | None,
        typer.Option(help="The longest that it may run. By default 480, or a suite's budget, or else 1,800."),
    ] = None,
    max_trials: Annotated[
        int | None, typer.Option(help="The most trials: 10 to 1,000. 150 by default.")
    ] = None,
    total_steps: Annotated[
        float | None, typer.Option(help="The steps of your whole run, for its hours, energy and cost.")
    ] = None,
    total_tokens: Annotated[float | None, typer.Option(help="In place of --total-steps.")] = None,
    price_usd_per_hour: Annotated[float | None, typer.Option(help="The price of the machine.")] = None,
    gpus: Annotated[str | None, typer.Option(help="For a command: its GPUs, as for `measure`.")] = None,
    assignments: SetOption = None,
    jobs: JobOption = None,
    where: WhereOption = None,
    host: OneHost = None,
    resume: ResumeOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Find the fewest changes that make a job faster and leave its learning as it is, and confirm them."""
    asked: dict[str, Any] = {"tune": None if resume else True, "tune_vary": vary, "metric": metric}
    asked |= {"time_budget_s": time_budget_s, "total_steps": total_steps, "total_tokens": total_tokens}
    asked |= {"price_usd_per_hour": price_usd_per_hour, "where": where, "max_trials": max_trials}
    if out:
        if assignments or jobs or where or host or resume:
            raise BadInput("--set, --job, --where, --host and --resume are for a suite, which takes no --out")
        _tune_command(arguments, out.absolute(), gpus, asked, format)
        return
    if len(arguments) > 1 or gpus:
        raise BadInput(
            "give one suite, or tune a command as: benchfleet tune --out DIR [--gpus …] -- COMMAND"
        )
    result = run_experiment("tune", arguments[0], assignments, asked, host, jobs=jobs, resume=resume)
    if result.answer:
        _print_answer(result.answer, format)
    if result.problem or result.is_interrupted or not (result.answer and result.answer.is_success):
        exit_with_answer(result, "tune", arguments[0])


def _tune_command(
    command: list[str], out: Path, gpus: str | None, asked: dict[str, Any], format: Format
) -> None:
    from benchfleet.campaign.experiments.tune_command import CommandTuning
    from benchfleet.quality.rules import read_rules
    from benchfleet.suite.experiment import DEFAULT_TUNE_BUDGET_S, ExperimentRequest
    from benchfleet.suite.files import validate_block

    settings, began_s = Settings.from_env(), time.monotonic()
    if "{" not in command[0] and shutil.which(command[0]) is None:
        raise BadInput(f"{command[0]}: no such command, or it isn't executable")
    read_rules(settings.include)
    given = {"time_budget_s": DEFAULT_TUNE_BUDGET_S["command"]} | {
        n: v for n, v in asked.items() if v is not None
    }
    tuning = CommandTuning(settings, out, command, gpus, validate_block(given, ExperimentRequest))
    say(f"Tuning for at most {given['time_budget_s']:g} s. The trials and their output are kept in {out}")
    with on_interrupt(tuning.interrupt):
        for trial, measurement in tuning.run():
            say(f"{time.monotonic() - began_s:4.0f} s  {_progress_in_words(trial, measurement)}")
    answer = tuning.answer()
    _print_answer(answer, format)
    if not answer.is_success:
        more = " with a larger --max-trials" * (answer.remedy == "more_trials")
        again = f"\nTo go on, give the same command again{more}." * bool(answer.remedy)
        if tuning.is_interrupted:
            say(f"Interrupted.{again}")
            raise typer.Exit(130)
        raise BenchfleetError(answer.summary + again)


def _progress_in_words(trial: "Trial", measurement: "Measurement") -> str:
    """Returns what a trial was for, and what came of it."""
    from benchfleet.stats.sequential.tuning import MOST_RUNS

    assert trial.side
    number = trial.round or 0
    stage = "learning" if number < 0 else "search" if number < MOST_RUNS else f"pair {number - MOST_RUNS + 1}"
    figures = (
        quantity(measurement.throughput, measurement.throughput_unit)
        or quantity(measurement.duration_s, "s"),
        quantity(measurement.gpu_energy_per_step_j, "J a step"),
        f"{measurement.compile_s:.0f} s compiling" if (measurement.compile_s or 0) >= 1 else None,
    )
    result = ", ".join(filter(None, figures)) if number >= 0 else None
    if measurement.status != "succeeded":
        result = (measurement.status or "").replace("_", " ")
    elif number >= 0 and measurement.verdict != "trusted":
        codes = [finding.code for finding in measurement.findings if finding.verdict == measurement.verdict]
        result = f"{measurement.verdict} ({', '.join(codes)})"
    return f"{stage:8}  {trial.side.name}" + f": {result}" * bool(result)


def _print_answer(answer: "Answer", format: Format) -> None:
    """Prints the rows, and the summary of a tuning that has ended. Only a table has it on standard output."""
    from benchfleet.cli import briefs
    from benchfleet.schema.outcome import TuneRow

    columns = list(TuneRow.model_fields)
    if answer.rows or format is not Format.TABLE:
        print_rows(
            columns, ([row[name] for name in columns] for row in answer.rows), format, briefs.tuned_setting
        )
    if answer.is_success and format is Format.TABLE:
        print("\n" * bool(answer.rows) + printable(answer.summary))
    elif answer.is_success:
        say(answer.summary)
