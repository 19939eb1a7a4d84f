"""The commands that come before a run: `init` and `plan`."""

import os
import shlex
import shutil
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from benchfleet.cli.terminal import Format, FormatOption, print_rows, say
from benchfleet.errors import BadInput
from benchfleet.settings import SHIPPED, Settings
from benchfleet.stats.nights import FEWEST_TRIALS
from benchfleet.suite.placeholders import as_text, fill_command

if TYPE_CHECKING:
    from benchfleet.suite.campaign import Campaign


_STARTING_FILES = (
    "dags/benchfleet_suites.py",
    "include/fleet.yaml",
    "include/suite.schema.json",
    "include/suites/demo.yaml",
    "include/expectations/*.yaml",
    "include/sql/*.sql",
)
SuiteArgument = Annotated[str, typer.Argument(help="The suite's path, or its name in include/suites/.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="Sets a variable of the suite. Repeatable."),
]
RepetitionsOption = Annotated[int | None, typer.Option(min=1, help="How often each case runs on each host.")]
JobOption = Annotated[list[str] | None, typer.Option("--job", help="Runs only this job. Repeatable.")]
HostOption = Annotated[
    list[str] | None, typer.Option("--host", help="Runs on this host or label. Repeatable.")
]
SeedOption = Annotated[int | None, typer.Option(min=0, max=2**31 - 1, help="Seeds the order of trials.")]
_LABELS = ("model", "framework", "mode", "precision", "batch_size")


def init(
    folder: Annotated[
        Path, typer.Argument(help="The project's folder, which is made if it doesn't exist.")
    ] = Path(),
) -> None:
    """Start a project: dags/, and include/ with a fleet, a suite, expectations and queries."""
    for source in (file for pattern in _STARTING_FILES for file in sorted(SHIPPED.glob(pattern))):
        target = folder / source.relative_to(SHIPPED)
        if os.path.lexists(target):
            say(f"Kept {target}")
            continue
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
        except OSError as error:
            raise BadInput(
                f"{error.filename}: {error.strerror}; name a folder that you can write to"
            ) from None
    say(f"The project is in {folder.absolute()}. From there, try: benchfleet plan demo")


def plan(
    suite: SuiteArgument,
    assignments: SetOption = None,
    repetitions: RepetitionsOption = None,
    jobs: JobOption = None,
    hosts: HostOption = None,
    seed: SeedOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Check a suite and list its trials, one row each."""
    _, _, _, campaign = checked(
        suite, assignments, repetitions=repetitions, jobs=jobs, hosts=hosts, seed=seed
    )
    if seed is None and campaign.suite.seed is None:
        campaign.seed = 0
        say("The order is that of seed 0. Without --seed or `seed`, each campaign draws its own.")
    if campaign.max_repetitions < FEWEST_TRIALS:
        say(
            f"This design can't decide anything: `compare` and its gate need {FEWEST_TRIALS} usable trials "
            f"a side, and `repetitions` allows only {campaign.max_repetitions} of each case. Raise it."
        )
    if campaign.suite.each_node and any(entry.is_pool for entry in campaign.hosts.values()):
        say("A pool's trials are listed once. Each node that it has when the campaign begins runs them all.")
    described = {}
    for case in campaign.cases:
        labels = (getattr(case.settings, name) for name in _LABELS)
        parameters = " ".join(f"{name}={as_text(value)}" for name, value in case.parameters.items())
        command = fill_command(case.job.command, case.preview_values, check_shell=False)
        described[id(case)] = [
            *(label if isinstance(label, str | int) else None for label in labels),
            *((case.parameters, command) if format is Format.JSON else (parameters, shlex.join(command))),
        ]
    rows = (
        [trial.host, trial.position + 1, trial.case.job.name, trial.repetition, *described[id(trial.case)]]
        for lane in campaign.lanes
        for trial in campaign.trials(lane)
    )
    print_rows(["host", "position", "job", "repetition", *_LABELS, "parameters", "command"], rows, format)


def checked(
    suite: str, assignments: list[str] | None, **fields: Any
) -> tuple[Settings, Path, dict[str, Any], "Campaign"]:
    """Plans the campaign that these options ask for, and raises BadInput if they are wrong.

    Returns the project's settings, the suite's path, the options as the config of an Airflow run, and the
    campaign.
    """
    from benchfleet.campaign import planning
    from benchfleet.suite.case import names_used
    from benchfleet.suite.files import find_suite
    from benchfleet.suite.suite import FORM_FIELDS

    path = find_suite(suite, Settings.from_env().include)
    # A suite in a project's include/suites/ goes with that project's fleet and expectations.
    in_project = path.parent.name == "suites" and Path(suite).is_file()
    settings = Settings.from_env(path.parent.parent if in_project else None)
    config = {name: value for name, value in fields.items() if value is not None}
    for assignment in assignments or ():
        name, equals, config[name] = assignment.partition("=")
        if not equals:
            raise BadInput(f"--set {assignment}: write it as NAME=VALUE")
        if name in FORM_FIELDS:
            raise BadInput(f"--set {name}: that is not a variable; see --help for its option")
    campaign = planning.plan(settings, path, config, "", datetime.now(UTC), "manual")
    running = {case.job.name: case.job for case in campaign.cases}
    used = {name for job in running.values() for name in names_used(campaign.suite, job)}
    for name in sorted(campaign.variables.keys() - used):
        say(f"{name} changes nothing: none of the jobs that run ({', '.join(running)}) reads it.")
    return settings, path, config, campaign
