"""Serving the embedded Airflow, running a campaign through Airflow, and summing it up."""

import shutil
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from benchfleet.airflow import names
from benchfleet.airflow.client import (
    AirflowApi,
    AirflowUnreachable,
    CampaignRun,
    reparse_dags,
    run_path,
    typed_config,
)
from benchfleet.airflow.embedded import EmbeddedAirflow, Services, airflow_for_one_campaign, has_dags
from benchfleet.atomic import write_atomically
from benchfleet.backends.pool.allocations import reasons_for_waiting
from benchfleet.backends.worker import WorkerBackend
from benchfleet.campaign.last_good_parse import LastGoodParse
from benchfleet.campaign.planning import without_missing_frameworks
from benchfleet.campaign.storage import read_campaign
from benchfleet.cli import briefs
from benchfleet.cli.terminal import Format, on_interrupt, print_rows, say
from benchfleet.clock import Clock
from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.quality.rules import read_rules
from benchfleet.results.filters import Filter
from benchfleet.results.links import page_url
from benchfleet.results.messages import on_machine
from benchfleet.results.migrate import open_warehouse
from benchfleet.results.results import Results
from benchfleet.results.rows import campaign_medians, campaign_remarks
from benchfleet.schema.outcome import Answer, HostProgress
from benchfleet.settings import Settings
from benchfleet.stats.compare.outcomes import Comparison
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.suite.base import case_name
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.files import suite_files
from benchfleet.suite.fleet import LOCAL, Host
from benchfleet.trial.host.state import HostLock
from benchfleet.trial.mailbox import StepMailbox

_INTERRUPTED_EXIT_CODE = 130
_POLL_S = 1.5
_KEPT_RUN_FOLDERS = 10
_MOST_RESTARTS = 10
_UNFINISHED_FILE = "unfinished.json"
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


class _Unfinished(BaseModel):
    """A campaign on an Airflow of its own. It is kept in that one's folder, in case the command is killed."""

    include: Path
    campaign: Campaign
    progress: dict[str, HostProgress]

    def end(self, settings: Settings, is_cancelled: bool) -> None:
        """Stops its trials, puts its hosts back and loads what it finished."""
        from benchfleet.airflow.connections import backend_of
        from benchfleet.campaign.pools import abandon

        progress = {
            lane: self.progress.get(lane, HostProgress()).model_copy(update={"cancelled": is_cancelled})
            for lane in self.campaign.lanes
        }
        abandon(replace(settings, include=self.include), self.campaign, progress, backend_of)


def serve(settings: Settings, port: int, users: Mapping[str, str]) -> None:
    """Runs the embedded Airflow until it is interrupted, and starts any service that stops again."""
    open_warehouse(settings)
    _end_killed_runs(settings)
    airflow = EmbeddedAirflow(settings.home / "airflow", settings, port, users=users)
    say(f"Starting Airflow with the suites in {settings.include / 'suites'}")
    try:
        airflow.start()
        print(f"Airflow:  {airflow.url}\nResults:  {airflow.url}/benchfleet/", flush=True)
        for name, password in airflow.passwords.items():
            print(f"Username: {name}\nPassword: {password}", flush=True)
        while True:
            try:
                airflow.services.restart_stopped(say)
                _trial_on_this_machine(settings)
            except OSError as error:  # A full disk or a lack of memory can pass.
                say(str(error))
            time.sleep(1)
    except KeyboardInterrupt:
        say(
            "Stopping. An unfinished campaign goes on at the next start. A running job goes on to its end, "
            "unless `benchfleet restore --cancel` stops it."
        )
    finally:
        with on_interrupt(lambda: say("Stopping.")):
            airflow.stop()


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
    _refuse_if_running_elsewhere(settings, campaign, api)
    if result.has_warehouse:
        _end_killed_runs(settings, resumed=campaign)
    if api is None:
        _run_embedded(settings, path, campaign, config, result)
    else:
        # Airflow knows a suite by its name, and so would run the original in place of a copy.
        for file in LastGoodParse.load(settings).read_suites(suite_files(settings.include)):
            if file.path == path and file.error:
                raise BadInput(file.error)
        _run_shared(settings, CampaignRun.trigger(api, campaign.suite.name, config), result)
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
    pairs = [row for row in rows if row.baseline is not None]
    # Pairs of unrelated jobs are worth a line only to explain why there is no other.
    for row in [row for row in pairs if not row.is_of_two_jobs] or pairs:
        name = case_name(None, row.job or row.suite, row.parameters) + on_machine(row.host, None)
        say(f"{name}, {row.value} against {row.baseline}: {_in_words(row, has_several_units)}.")


def _embedded_folders(settings: Settings) -> list[Path]:
    return [settings.home / "airflow", *(settings.home / "runs").glob("*")]


def _refuse_if_running_elsewhere(settings: Settings, campaign: Campaign, api: AirflowApi | None) -> None:
    """Raises if another of this home's Airflows runs the campaign. Each only knows its own runs."""
    dag_id = names.campaign_dag_id(campaign.suite.name)
    for other in filter(None, map(EmbeddedAirflow.running_in, _embedded_folders(settings))):
        for run_id in () if api and api.url == other.url else names.earlier_run_ids(campaign, ""):
            if (run := other.get(run_path(dag_id, run_id))) and run["state"] not in names.ENDED:
                raise BenchfleetError(names.already_running(campaign.id, f"{run_id} at {other.url}"))


def _end_killed_runs(settings: Settings, resumed: Campaign | None = None) -> None:
    """Ends the campaigns whose command was killed, as Ctrl-C would have. They would keep their hosts."""
    for path in settings.home.glob(f"runs/*/{_UNFINISHED_FILE}"):
        if EmbeddedAirflow.running_in(path.parent):
            continue
        with suppress(FileNotFoundError, BadInput, ValueError):  # Another command or store may have it.
            left = _Unfinished.model_validate_json(path.read_bytes())
            path.unlink()
            campaign = left.campaign
            say(f"The command that ran {campaign.id} was killed. Ending what it left.")
            Services(path.parent).end()
            # A resumed campaign attaches to its running job, except on a pool, where it gets other nodes.
            goes_on = (
                resumed and resumed.id == campaign.id and not any(h.is_pool for h in campaign.hosts.values())
            )
            if not goes_on and read_campaign(Store.of(settings), campaign.id).runs == campaign.runs:
                left.end(settings, is_cancelled=False)


def _trial_on_this_machine(settings: Settings) -> str | None:
    """Returns the trial that has this machine. One that only waits for a stopped Airflow is ended."""
    if (lease := HostLock(folder := settings.home / "host", Clock()).lease()) is None:
        return None
    mailbox = StepMailbox(folder, lease.trial_id)
    if not (mailbox.is_open() and mailbox.next_step()):
        stopped = filter(None, map(EmbeddedAirflow.url_if_stopped, _embedded_folders(settings)))
        if any((lease.lane or "").startswith(f"{url}/") for url in stopped):
            WorkerBackend(settings, LOCAL, Host()).restore(cancelling=lease.trial_id)
            return None
    return lease.trial_id


def _run_shared(settings: Settings, campaign_run: CampaignRun, result: RunResult) -> None:
    try:
        result.problem = _follow(settings, campaign_run)
    except KeyboardInterrupt:
        say("Cancelling. Airflow loads the finished trials; press Ctrl-C again not to wait for that.")
        campaign_run.cancel()
        result.problem, result.is_interrupted = _follow(settings, campaign_run), True
    result.campaign, result.answer = campaign_run.campaign(), campaign_run.answer()
    for follow_up in campaign_run.follow_ups():
        say(f"Airflow goes on to look into the result, in {follow_up.path}")


def _run_embedded(
    settings: Settings, path: Path, campaign: Campaign, config: dict[str, Any], result: RunResult
) -> None:
    """Runs on an Airflow started for this campaign alone, so that nothing is left to start again later."""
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
        result.problem = _follow(settings, first_run, airflow)
        result.campaign, result.answer = first_run.campaign(), first_run.answer()
        # What a suite's `confirm` starts would end with this Airflow.
        unfinished = first_run.follow_ups()
        while unfinished:
            problem, answer = _follow(settings, unfinished[0], airflow), unfinished[0].answer()
            say(problem or (answer.summary if answer else ""))
            unfinished = [*unfinished[1:], *unfinished[0].follow_ups()]
    except (KeyboardInterrupt, BenchfleetError) as error:
        result.problem, result.is_interrupted = str(error), isinstance(error, KeyboardInterrupt)
        say("Stopping.")
    finally:
        with on_interrupt(lambda: say("Stopping. The finished trials are being saved.")):
            last_states = [_last_known(settings, campaign_run) for campaign_run in unfinished]
            (folder / _UNFINISHED_FILE).unlink(missing_ok=True)
            airflow.stop(is_idle=not unfinished)
            for left in filter(None, last_states):
                left.end(settings, result.is_interrupted)
                result.campaign = left.campaign


def _last_known(settings: Settings, campaign_run: CampaignRun) -> _Unfinished | None:
    campaign, progress = campaign_run.last_known()
    return _Unfinished(include=settings.include, campaign=campaign, progress=progress) if campaign else None


def _follow(settings: Settings, campaign_run: CampaignRun, own: EmbeddedAirflow | None = None) -> str | None:
    """Shows a run's progress until it ends, and keeps its `own` Airflow up. Returns why it failed, if so."""
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    shown_count, state, told_reasons = None, "queued", set[str]()
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Planning", total=None)
        while state not in names.ENDED:
            time.sleep(_POLL_S)
            if own:
                if own.services.restart_count >= _MOST_RESTARTS:
                    own.services.check()
                own.services.restart_stopped(say)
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
                    if own and ended != shown_count and (left := _last_known(settings, campaign_run)):
                        write_atomically(own.folder / _UNFINISHED_FILE, left.model_dump_json().encode())
                    reasons = {
                        f"in the queue: {why}" for why in reasons_for_waiting(settings.home, campaign.id)
                    }
                    trial_id = _trial_on_this_machine(settings) if LOCAL in campaign.hosts else None
                    if trial_id and not trial_id.startswith(campaign.id):
                        reasons.add(f"for this machine, which has the trial {trial_id}")
                    for reason in reasons - told_reasons:
                        say(f"Waiting {reason}")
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
