"""Running a campaign through Airflow, and waiting for its end. `run`, `ab` and `bisect` share this."""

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
from benchfleet.airflow.embedded import EmbeddedAirflow
from benchfleet.airflow.following import CampaignRun, reparse_dags, typed_config
from benchfleet.airflow.one_campaign import airflow_for_one_campaign, has_dags
from benchfleet.airflow.rest import AirflowApi, AirflowUnreachable
from benchfleet.backends.pool.listing import reasons_for_waiting
from benchfleet.campaign.frameworks import without_missing_frameworks
from benchfleet.cli.interrupts import on_interrupt
from benchfleet.cli.rows import say
from benchfleet.errors import BenchfleetError
from benchfleet.quality.rules import read_rules
from benchfleet.results.links import page_url
from benchfleet.schema.answer import Answer
from benchfleet.settings import Settings
from benchfleet.store.warehouse.migrate import open_warehouse
from benchfleet.suite.campaign import Campaign

INTERRUPTED = 130
_POLL_S = 1.5
_KEPT_RUN_FOLDERS = 10


@dataclass
class Ending:
    has_warehouse: bool
    """Whether the one that this command can open is the one that the campaign loads."""
    campaign: Campaign | None = None
    answer: Answer | None = None
    problem: str | None = None
    is_interrupted: bool = False

    def exit_unless_well(self, command: str) -> None:
        if self.is_interrupted:
            resume = f" To go on: benchfleet {command} --resume {self.campaign.id}" if self.campaign else ""
            say(f"Interrupted.{resume}")
            raise typer.Exit(INTERRUPTED)
        if self.problem:
            raise BenchfleetError(self.problem)


def through_airflow(settings: Settings, path: Path, campaign: Campaign, config: dict[str, Any]) -> Ending:
    """`campaign` is as this machine plans it. Airflow plans its own from `config`."""
    config = typed_config(campaign.suite, config)
    read_rules(settings.include)
    api = AirflowApi.configured()
    for reason in () if api else without_missing_frameworks(campaign)[1]:
        say(f"Left out: {reason}.")
    ending = Ending(has_warehouse=api is None or settings.warehouse_url is not None)
    if ending.has_warehouse:
        open_warehouse(settings)
    if api is None and path.parent == settings.include / "suites":
        api = EmbeddedAirflow.running_in(settings.home / "airflow", settings.include)
        if api:
            reparse_dags(api)
    if api is None:
        _run_embedded(settings, path, campaign, config, ending)
    else:
        _run_shared(CampaignRun.trigger(api, campaign.suite.name, config), ending)
    return ending


def _run_shared(campaign_run: CampaignRun, ending: Ending) -> None:
    try:
        ending.problem = _follow(campaign_run, lambda: None)
    except KeyboardInterrupt:
        say("Cancelling. Airflow loads the finished trials; press Ctrl-C again not to wait for that.")
        campaign_run.cancel()
        ending.problem, ending.is_interrupted = _follow(campaign_run, lambda: None), True
    ending.campaign, ending.answer = campaign_run.campaign(), campaign_run.answer()
    for follow_up in campaign_run.follow_ups():
        say(f"Airflow goes on to look into the result, in {follow_up.path}")


def _run_embedded(
    settings: Settings, path: Path, campaign: Campaign, config: dict[str, Any], ending: Ending
) -> None:
    """On an Airflow for this campaign alone, so that nothing of it is left to start again later."""
    from benchfleet.airflow.connections import backend_of
    from benchfleet.campaign.abandon import abandon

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
        unfinished.append(own := CampaignRun.trigger(airflow.api, campaign.suite.name, config))
        ending.problem = _follow(own, airflow.services.check)
        ending.campaign, ending.answer = own.campaign(), own.answer()
        # What a suite's `confirm` starts would end with this Airflow.
        unfinished = own.follow_ups()
        while unfinished:
            problem, answer = _follow(unfinished[0], airflow.services.check), unfinished[0].answer()
            say(problem or (answer.summary if answer else ""))
            unfinished = [*unfinished[1:], *unfinished[0].follow_ups()]
    except (KeyboardInterrupt, BenchfleetError) as error:
        ending.problem, ending.is_interrupted = str(error), isinstance(error, KeyboardInterrupt)
        say("Stopping.")
    finally:
        with on_interrupt(lambda: say("Stopping. The finished trials are being saved.")):
            known = [campaign_run.last_known() for campaign_run in unfinished]
            airflow.stop()
            for planned, progress in known:
                if planned:
                    abandon(settings, planned, progress, backend_of)
                    ending.campaign = planned


def _follow(campaign_run: CampaignRun, check: Callable[[], None]) -> str | None:
    """Returns why the campaign failed, if it did."""
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    shown, state, home, told = None, "queued", Settings.from_env().home, set[str]()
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
                    if shown is None:
                        say(f"Follow it at {page_url(campaign_run.api.url, 'campaign', id=campaign.id)}")
                    total = campaign.trial_count
                    ended = min(ended, total)  # A trial that was run again has ended twice.
                    reasons = reasons_for_waiting(home, campaign.id)
                    for reason in reasons - told:
                        say(f"Waiting in the queue: {reason}")
                    told = reasons
                    doing = campaign.id if ended < total else "Validating and loading"
                    bar.update(task, description=doing, completed=ended, total=total)
                    if ended != shown and not console.is_terminal:
                        most = "at most " if campaign.experiment else ""
                        say(f"{campaign.id}: {ended} of {most}{total} trials have ended")
                    shown = ended
                bar.refresh()
    if state == "success":
        return None
    return (
        campaign_run.xcom(names.ANALYSE, names.ERROR_KEY)
        or f"the campaign failed; see {campaign_run.path} in Airflow"
    )
