"""Running a campaign through Airflow, waiting for its end, and summing it up."""

import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from benchfleet.airflow import names
from benchfleet.airflow.client import AirflowApi, AirflowUnreachable, CampaignRun, reparse_dags, typed_config
from benchfleet.airflow.embedded import EmbeddedAirflow, airflow_for_one_campaign, has_dags
from benchfleet.backends.pool.allocations import reasons_for_waiting
from benchfleet.campaign.planning import without_missing_frameworks
from benchfleet.cli import briefs
from benchfleet.cli.terminal import Format, on_interrupt, print_rows, say
from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.quality.rules import read_rules
from benchfleet.results.filters import Filter
from benchfleet.results.links import page_url
from benchfleet.results.messages import on_machine
from benchfleet.results.migrate import open_warehouse
from benchfleet.results.results import Results
from benchfleet.results.rows import campaign_medians, campaign_remarks
from benchfleet.schema.outcome import Answer
from benchfleet.settings import Settings
from benchfleet.stats.compare.outcomes import Comparison
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.suite.base import case_name
from benchfleet.suite.campaign import Campaign

_INTERRUPTED_EXIT_CODE = 130
_POLL_S = 1.5
_KEPT_RUN_FOLDERS = 10
_COMPARED = ("throughput", "duration_s", "gpu_energy_j")


@dataclass
class RunResult:
    """How a campaign's run ended, as far as the command that waited for it can tell."""

    has_warehouse: bool
    """Whether the warehouse that this command can open is the one that the campaign loads."""
    campaign: Campaign | None = None
    answer: Answer | None = None
    problem: str | None = None
    is_interrupted: bool = False

    def exit_on_failure(self, command: str) -> None:
        """Exits if the run was interrupted, saying how `command` resumes it. Raises if the run failed."""
        if self.is_interrupted:
            resume = f" To go on: benchfleet {command} --resume {self.campaign.id}" if self.campaign else ""
            say(f"Interrupted.{resume}")
            raise typer.Exit(_INTERRUPTED_EXIT_CODE)
        if self.problem:
            raise BenchfleetError(self.problem)


def through_airflow(settings: Settings, path: Path, campaign: Campaign, config: dict[str, Any]) -> RunResult:
    """Runs a campaign on the configured Airflow, or else on an embedded one, and waits for its end.

    `campaign` is as this machine plans it. Airflow plans its own from `config`.
    """
    config = typed_config(campaign.suite, config)
    read_rules(settings.include)
    api = AirflowApi.configured()
    for reason in () if api else without_missing_frameworks(campaign)[1]:
        say(f"Left out: {reason}.")
    result = RunResult(has_warehouse=api is None or settings.warehouse_url is not None)
    if result.has_warehouse:
        open_warehouse(settings)
    if api is None and path.parent == settings.include / "suites":
        api = EmbeddedAirflow.running_in(settings.home / "airflow", settings.include)
        if api:
            reparse_dags(api)
    if api is None:
        _run_embedded(settings, path, campaign, config, result)
    else:
        _run_shared(CampaignRun.trigger(api, campaign.suite.name, config), result)
    return result


def print_summary(warehouse: Warehouse, campaign_id: str, format: Format) -> None:
    """Prints a campaign's medians, and says what was found wrong with its trials."""
    say(f"Campaign {campaign_id}, medians:")
    print_rows(*campaign_medians(warehouse, campaign_id), format, briefs.campaign_medians)
    for remark in campaign_remarks(warehouse, campaign_id):
        say(remark)


def say_comparison(results: Results, campaign_id: str, by: str) -> None:
    """Says in a line for each case and metric how the values of the suite's `compare_by` compare."""
    try:
        selection = results.select(Filter({"campaign_id": [campaign_id]}))
        rows = selection.compare(by, usual=_COMPARED)
    except BadInput as error:  # The campaign itself went well.
        say(f"compare_by: {error}")
        return
    has_several_units = selection.trials["throughput_unit"].nunique() > 1
    for row in (row for row in rows if row.baseline is not None):
        name = case_name(None, row.job or row.suite, row.parameters) + on_machine(row.host, None)
        say(f"{name}, {row.value} against {row.baseline}: {_in_words(row, has_several_units)}.")


def _run_shared(campaign_run: CampaignRun, result: RunResult) -> None:
    try:
        result.problem = _follow(campaign_run, lambda: None)
    except KeyboardInterrupt:
        say("Cancelling. Airflow loads the finished trials; press Ctrl-C again not to wait for that.")
        campaign_run.cancel()
        result.problem, result.is_interrupted = _follow(campaign_run, lambda: None), True
    result.campaign, result.answer = campaign_run.campaign(), campaign_run.answer()
    for follow_up in campaign_run.follow_ups():
        say(f"Airflow goes on to look into the result, in {follow_up.path}")


def _run_embedded(
    settings: Settings, path: Path, campaign: Campaign, config: dict[str, Any], result: RunResult
) -> None:
    """Runs on an Airflow started for this campaign alone, so that nothing is left to start again later."""
    from benchfleet.airflow.connections import backend_of
    from benchfleet.campaign.pools import abandon

    runs = settings.home / "runs"
    for old in sorted(runs.glob("*"))[:-_KEPT_RUN_FOLDERS]:
        if not EmbeddedAirflow.running_in(old):
            shutil.rmtree(old, ignore_errors=True)
    folder = runs / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}"
    dag_ids = [names.campaign_dag_id(campaign.suite.name), *map(names.trial_dag_id, campaign.hosts)]
    say(f"Starting Airflow. Its logs are in {folder}")
    airflow = airflow_for_one_campaign(path, folder, settings)
    unfinished: list[CampaignRun] = []
    try:
        airflow.start()
        airflow.wait_for(lambda: has_dags(airflow.api, dag_ids), "the DAGs")
        if sys.stderr.isatty():  # A CI job's log is no place for a password.
            say(f"To log in to it: {airflow.api.username}, {airflow.api.password}")
        unfinished.append(first_run := CampaignRun.trigger(airflow.api, campaign.suite.name, config))
        result.problem = _follow(first_run, airflow.services.check)
        result.campaign, result.answer = first_run.campaign(), first_run.answer()
        # What a suite's `confirm` starts would end with this Airflow.
        unfinished = first_run.follow_ups()
        while unfinished:
            problem, answer = _follow(unfinished[0], airflow.services.check), unfinished[0].answer()
            say(problem or (answer.summary if answer else ""))
            unfinished = [*unfinished[1:], *unfinished[0].follow_ups()]
    except (KeyboardInterrupt, BenchfleetError) as error:
        result.problem, result.is_interrupted = str(error), isinstance(error, KeyboardInterrupt)
        say("Stopping.")
    finally:
        with on_interrupt(lambda: say("Stopping. The finished trials are being saved.")):
            last_states = [campaign_run.last_known() for campaign_run in unfinished]
            airflow.stop()
            for planned, progress in last_states:
                if planned:
                    abandon(settings, planned, progress, backend_of)
                    result.campaign = planned


def _follow(campaign_run: CampaignRun, check: Callable[[], None]) -> str | None:
    """Shows a run's progress until it ends. Returns why the campaign failed, if it did."""
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    shown_count, state, home, told_reasons = None, "queued", Settings.from_env().home, set[str]()
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Planning", total=None)
        while state not in names.ENDED:
            time.sleep(_POLL_S)
            check()
            with suppress(AirflowUnreachable):  # The campaign goes on through a restart.
                state, ended, campaign = (
                    campaign_run.state(),
                    campaign_run.ended_trials(),
                    campaign_run.campaign(),
                )
                if campaign:
                    if shown_count is None:
                        say(f"Follow it at {page_url(campaign_run.api.url, 'campaign', id=campaign.id)}")
                    total = campaign.trial_count
                    ended = min(ended, total)  # A trial that was run again has ended twice.
                    reasons = reasons_for_waiting(home, campaign.id)
                    for reason in reasons - told_reasons:
                        say(f"Waiting in the queue: {reason}")
                    told_reasons = reasons
                    doing = campaign.id if ended < total else "Validating and loading"
                    bar.update(task, description=doing, completed=ended, total=total)
                    if ended != shown_count and not console.is_terminal:
                        most = "at most " if campaign.experiment else ""
                        say(f"{campaign.id}: {ended} of {most}{total} trials have ended")
                    shown_count = ended
                bar.refresh()
    if state == "success":
        return None
    return (
        campaign_run.xcom(names.ANALYSE, names.ERROR_KEY)
        or f"the campaign failed; see {campaign_run.path} in Airflow"
    )


def _in_words(row: Comparison, with_unit: bool) -> str:
    metric = f"{row.metric} in {row.unit}" if with_unit and row.unit else row.metric
    if row.ratio:
        return f"{metric} {row.ratio:.2f} times ({row.ratio_low:.2f} to {row.ratio_high:.2f}), {row.outcome}"
    if row.difference is not None:
        return f"{metric} {row.mean:.4g} against {row.baseline_mean:.4g}, {row.outcome}"
    return f"{metric} {row.outcome} ({row.reason})"
