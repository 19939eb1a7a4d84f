"""A campaign's page: how far it has got, what each host is doing, and the buttons to cancel and resume it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from urllib.parse import quote

from benchfleet.backends.pool.allocations import QUEUE_LOG_PREFIX
from benchfleet.campaign.dispatch import awaited_trial, needed_trials
from benchfleet.campaign.storage import read_campaign
from benchfleet.errors import BadInput, NotFound
from benchfleet.results.raw_files import RawFiles
from benchfleet.results.views.nights import read_campaigns
from benchfleet.results.views.trials import campaign_trials, experiment_summaries
from benchfleet.schema.measurement import Result
from benchfleet.schema.outcome import CampaignRecord
from benchfleet.store.raw import trial_key
from benchfleet.suite.base import canonical_json, case_name
from benchfleet.suite.campaign import Campaign, Trial
from benchfleet.web import formatting as fmt
from benchfleet.web.content import Action, Block, Cell, Columns, Link, Log, Notice, Page, Table, Tiles
from benchfleet.web.pages.trial import output_log
from benchfleet.web.source import Query, Run, Source, Visitor


def campaign_page(source: Source, query: Query) -> Page:
    """Returns the page of the campaign that the query names by its `id`, or by Airflow's `dag` and `run`."""
    run, campaign = _run_and_campaign(source, query)
    campaign_id = campaign.id if campaign else query.one("id") or ""
    record = next(iter(read_campaigns(source, [campaign_id])), None)
    suite = campaign.suite.name if campaign else run.suite if run else record.suite if record else None
    if suite is None or not source.may_see(suite):
        asked = f"campaign {campaign_id!r}" if campaign_id else "campaign of this run"
        raise NotFound(f"benchfleet has no {asked} that you may see")
    loaded = campaign_trials(source, campaign_id)
    is_active = bool(run and run.is_active)
    blocks: list[Block] = [
        *fmt.exclusion_notices(source, source.everything.narrowed(campaign_id=[campaign_id]))
    ]
    blocks += _chosen_output(source, suite, campaign_id, query.one("trial"))
    if run and is_active:
        blocks += _running_blocks(source.visitor, run, query)
    else:
        blocks += _ending(source, run, record, loaded)
    links = {"Its results": Link.to("", campaign=campaign_id)} if loaded else {}
    if run:
        links["Its run in Airflow"] = Link(f"../dags/{run.dag_id}/runs/{quote(run.run_id, safe='')}")
    is_whole = record and record.finished_at and not any(trial.status == "cancelled" for trial in loaded)
    return Page(
        f"Campaign {campaign_id}" if campaign_id else f"A campaign of {suite}",
        [*fmt.sample_notice(trial.source for trial in loaded), *blocks, _trials_table(loaded)],
        f"{'Running' if is_active else 'Not running'}, as of {datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC.",
        links,
        has_filters=False,
        actions=list(_actions(source.visitor, run, None if is_whole else campaign)),
        is_live=is_active,
    )


def _run_and_campaign(source: Source, query: Query) -> tuple[Run | None, Campaign | None]:
    if run_id := query.one("run"):
        run = source.visitor.run(query.one("dag") or "", run_id)
        return run, run.campaign if run else None
    with suppress(BadInput):  # A hand-written DAG's campaign has only its row.
        campaign = read_campaign(source.results.store, query.one("id") or "")
        dag_id, _, run_id = (campaign.runs or [""])[-1].partition("/")
        return source.visitor.run(dag_id, run_id), campaign
    return None, None


def _ending(
    source: Source, run: Run | None, record: CampaignRecord | None, loaded: list[Result]
) -> Iterator[Block]:
    if error := (run.error if run else None) or (record.problem or record.unfinished if record else None):
        yield Notice(error, "bad")
    if record is None or record.finished_at is None:
        if not error:
            yield Notice("It has not finished, and this Airflow is not running it.", "warning")
        return
    yield from map(Notice, experiment_summaries(source, record.campaign_id))
    cancelled = sum(trial.status == "cancelled" for trial in loaded)
    excluded = sum(trial.set_aside == "excluded" for trial in loaded)
    trusted = sum(trial.verdict == "trusted" and trial.set_aside != "excluded" for trial in loaded)
    yield Tiles(
        {
            "Done": fmt.count(len(loaded) - cancelled),
            "Trusted": fmt.count(trusted, "good"),
            **({"Excluded": fmt.count(excluded, "warning")} if excluded else {}),
            "Cancelled": fmt.count(cancelled, "warning"),
            "Ended (UTC)": fmt.when(record.finished_at),
        }
    )


def _chosen_output(source: Source, suite: str, campaign_id: str, trial_id: str | None) -> Iterator[Block]:
    """Yields a trial's output from the store, which has it long before the warehouse has the trial."""
    if trial_id and "/" not in trial_id and source.visitor.may("output", suite):
        raw = RawFiles(source.results.store, trial_key(campaign_id, trial_id), trial_id)
        with suppress(FileNotFoundError):
            if reason := (trial := raw.measurement()).status_reason:
                yield Notice(f"{fmt.name_of_case(trial)} on {trial.host}: {reason}", "bad")
        logs = output_log(raw, f" of {trial_id}", folded=False)
        yield next(logs, Notice(f"{trial_id} left no output."))


def _actions(visitor: Visitor, run: Run | None, campaign: Campaign | None) -> Iterator[Action]:
    """Yields Cancel while the run is active, and otherwise Resume if there is a `campaign` to resume."""
    if run and run.is_active:
        if visitor.may("cancel", run.suite):
            path = f"dags/{run.dag_id}/dagRuns/{quote(run.run_id, safe='')}"
            then = Link.to("campaign", dag=run.dag_id, run=run.run_id)
            yield Action("Cancel", "PATCH", path, {"state": "failed"}, then)
    elif campaign and visitor.may("resume", name := campaign.suite.name) and (dag_id := visitor.dag_of(name)):
        run_id = f"resume__{campaign.id}__{datetime.now(UTC):%Y%m%dT%H%M%S}"
        body = {"dag_run_id": run_id, "logical_date": None, "conf": {"resume": campaign.id}}
        then = Link.to("campaign", dag=dag_id, run=run_id)
        yield Action("Resume", "POST", f"dags/{dag_id}/dagRuns", body, then)


def _trials_table(rows: list[Result]) -> Table:
    columns: Columns = {
        "Trial": fmt.trial_cell,
        "Case": fmt.name_of_case,
        "Host": lambda row: row.host,
        "Start (UTC)": lambda row: fmt.when(row.started_at),
        "Status": lambda row: Cell(row.status or "not recorded", detail=row.status_reason),
        "Verdict": lambda row: replace(fmt.verdict_cell(row.verdict), detail=row.set_aside),
    }
    return Table("trials", "Trials in the warehouse", rows, columns, most_shown=30)


@dataclass(frozen=True)
class _Lane:
    name: str
    done: int
    to_come: int
    trial: Trial | None
    step: str | None
    ended_early: str | None


def _running_blocks(visitor: Visitor, run: Run, query: Query) -> Iterator[Block]:
    if (campaign := run.campaign) is None:
        yield Notice(run.error, "bad") if run.error else Notice("It is being planned.")
        return
    lanes = [_lane(run, campaign, name) for name in campaign.lanes]
    busy = [lane for lane in lanes if lane.step]
    may_stop_early = campaign.experiment or not isinstance(campaign.suite.repetitions, int)
    to_come = fmt.count(sum(lane.to_come for lane in lanes))
    counts = {"Done": fmt.count(sum(lane.done for lane in lanes)), "Running": fmt.count(len(busy))}
    counts["To come"] = replace(to_come, detail="at most") if may_stop_early else to_come
    yield Tiles(counts | {"Time left": _time_left(run, campaign, lanes)})
    if not any(lane.trial or lane.to_come for lane in lanes):
        yield Notice("Its trials have ended, and are being validated and loaded.")
    columns: Columns = {
        "Host": lambda lane: Cell(
            lane.name, link=Link.to("campaign", dag=run.dag_id, run=run.run_id, lane=lane.name)
        ),
        "Done": lambda lane: fmt.count(lane.done),
        "To come": lambda lane: fmt.count(lane.to_come),
        "Trial": lambda lane: lane.trial and _trial_name(lane.trial),
        "Now": lambda lane: _doing(visitor, lane),
    }
    caption = "Choose a host to see its output." if len(lanes) > 1 else None
    yield Table("lanes", "Hosts", lanes, columns, caption, most_shown=30)
    shown = next((lane for lane in busy if query.one("lane") in (None, lane.name)), None)
    if shown and shown.trial and shown.step and visitor.may("output", run.suite):
        output = "\n".join(visitor.log(shown.trial, shown.step)) or "None yet."
        yield Log(f"Output of {_trial_name(shown.trial)} on {shown.name}", output, folded=False)


def _lane(run: Run, campaign: Campaign, name: str) -> _Lane:
    progress, step = run.progress[name], run.steps.get(name)
    if campaign.experiment:
        done, left = len(progress.readings), campaign.trial_count - len(progress.readings)
    else:
        positions = [trial.position for trial in needed_trials(campaign, name, progress)]
        done = sum(position < progress.next_position for position in positions) - len(progress.waiting_for)
        left = len(progress.waiting_for) if progress.ended_early else len(positions) - done
    trial = awaited_trial(campaign, name, progress)
    return _Lane(name, done, left - bool(step), trial, step, progress.ended_early)


def _trial_name(trial: Trial) -> str:
    case = case_name(None, trial.case.job.name, canonical_json(trial.case.parameters))
    return f"{case}, warm-up" if trial.set_aside == "warmup" else f"{case}, trial {trial.repetition}"


def _doing(visitor: Visitor, lane: _Lane) -> Cell:
    if lane.trial is None:
        return Cell("stopped", tone="warning", detail=lane.ended_early) if lane.ended_early else Cell("")
    if lane.step == "provision" and lane.trial.entry.is_pool:
        last = "".join(visitor.log(lane.trial, lane.step)[-1:])
        if last.startswith(QUEUE_LOG_PREFIX):
            return Cell("in the queue", tone="warning", detail=last)
    return Cell(lane.step or "waiting for its turn")


def _time_left(run: Run, campaign: Campaign, lanes: list[_Lane]) -> Cell:
    if not run.trial_s:
        return Cell("not known", why="No trial has succeeded yet.")
    usual_s = max(run.trial_s.values())
    left_s = max((lane.to_come + bool(lane.step) / 2) * run.trial_s.get(lane.name, usual_s) for lane in lanes)
    if campaign.deadline:
        left_s = min(left_s, (campaign.deadline - datetime.now(UTC)).total_seconds())
    hours, minutes = divmod(max(round(left_s / 60), 1), 60)
    return Cell(f"{hours} h {minutes} min" if hours else f"{minutes} min", detail="at the pace so far")
