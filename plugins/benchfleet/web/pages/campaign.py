"""A campaign's page: how far it has got, what each host is doing, and the buttons to cancel and resume it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from urllib.parse import quote

from benchfleet.backends.pool.allocations import QUEUE_LOG_PREFIX
from benchfleet.campaign.dispatch import awaited_trial, needed_trials
from benchfleet.campaign.storage import read_campaign
from benchfleet.clock import in_utc
from benchfleet.errors import BadInput, NotFound
from benchfleet.results.raw_files import RawFiles
from benchfleet.results.views.nights import read_campaigns
from benchfleet.results.views.trials import campaign_trials, read_experiments
from benchfleet.schema.measurement import Result
from benchfleet.schema.outcome import CampaignRecord
from benchfleet.store.raw import trial_key
from benchfleet.suite.base import canonical_json, case_name
from benchfleet.suite.campaign import Campaign, Trial
from benchfleet.web import formatting as fmt
from benchfleet.web.content import Action, Block, Cell, Columns, Link, Log, Notice, Page, Table, Tiles
from benchfleet.web.pages.decisions import excluding
from benchfleet.web.pages.experiments import answer_notice, campaign_trials_table
from benchfleet.web.pages.trial import output_log
from benchfleet.web.source import Query, Run, Source, Visitor

_STATES = {"running": "Running", "waiting": "Resumed", "cancelling": "Cancelled", "cancelled": "Cancelled"}
_LOADING = "No more of its trials run. Those that finished are loaded once this machine is between trials."


def campaign_page(source: Source, query: Query) -> Page:
    """Returns the page of the campaign that the query names by its `id`, or by Airflow's `dag` and `run`."""
    run, campaign = _run_and_campaign(source, query)
    campaign_id = campaign.id if campaign else query.one("id") or ""
    record = next(iter(read_campaigns(source, [campaign_id])), None)
    suite = campaign.suite.name if campaign else run.suite if run else record.suite if record else None
    if suite is None or not source.may_see(suite):
        asked = f"campaign {campaign_id!r}" if campaign_id else "campaign of this run"
        raise NotFound(f"benchfleet has no {asked} that you may see")
    loaded, state = campaign_trials(source, campaign_id), run.state if run else "ended"
    is_finished = bool(record and record.finished_at)
    if state == "ended" and record and record.cancelled:
        state = "cancelled"
    is_whole = is_finished and state == "ended" and not any(trial.status == "cancelled" for trial in loaded)
    blocks: list[Block] = [
        *_actions(source.visitor, run, None if is_whole else campaign),
        *fmt.sample_notice(trial.source for trial in loaded),
        *fmt.exclusion_notices(source, source.everything.narrowed(campaign_id=[campaign_id])),
        *_chosen_output(source, suite, campaign_id, query.one("trial")),
    ]
    links, is_live = {}, state in ("running", "waiting", "cancelling")
    if run and state == "running":
        blocks += _running_blocks(source.visitor, run, query)
    elif is_live:
        later = "It starts again once the trials of its cancelled run are loaded."
        blocks.append(Notice(later if state == "waiting" else _LOADING))
    else:
        experiments = read_experiments(source, campaign_id)
        blocks += [*map(answer_notice, experiments), *_ending(run, record, loaded, state == "cancelled")]
        blocks += excluding(source, "campaign", campaign_id, any(not trial.set_aside for trial in loaded))
        links = {"Its results": Link.to("experiments", id=campaign_id)} if experiments else {}
    if loaded and not (record and record.experiment):
        links["Its results"] = Link.to("", campaign=campaign_id)
    if run and run.run_id:
        links["Its run in Airflow"] = Link(f"../dags/{run.dag_id}/runs/{quote(run.run_id, safe='')}")
    words = _STATES.get(state, "Finished" if is_finished else "Not running")
    return Page(
        f"Campaign {campaign_id}" if campaign_id else f"A campaign of {suite}",
        [*blocks, campaign_trials_table(loaded, campaign, "Trials in the warehouse")],
        f"{words}, as of {datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC.",
        links,
        has_filters=False,
        is_live=is_live,
    )


def _run_and_campaign(source: Source, query: Query) -> tuple[Run | None, Campaign | None]:
    """Returns a campaign with its present run, even if the query names one of its earlier runs."""
    named = source.visitor.run(query.one("dag") or "", run_id) if (run_id := query.one("run")) else None
    campaign = named.campaign if named else None
    with suppress(BadInput):  # A hand-written DAG's campaign has only its row.
        stored = read_campaign(source.results.store, (named.campaign_id if named else query.one("id")) or "")
        campaign = stored if named is None or named.suite == stored.suite.name else campaign
    if campaign is None or (run := source.visitor.run_of(campaign)) is None:
        return named, campaign
    # A Resume that was refused is none of the campaign's runs, and only it knows why.
    is_refused = named and named.error and named.campaign is None
    return replace(run, error=named.error) if named and is_refused else run, campaign


def _ending(
    run: Run | None, record: CampaignRecord | None, loaded: list[Result], is_cancelled: bool
) -> Iterator[Block]:
    if error := (run.error if run else None) or (record.problem if record else None):
        yield Notice(error, "bad")
    elif record and record.unfinished:
        yield Notice(record.unfinished, "plain" if is_cancelled else "bad")
    if record is None or record.finished_at is None:
        if not (error or is_cancelled):
            yield Notice("It has not finished, and this Airflow is not running it.", "warning")
        return
    cancelled = sum(trial.status == "cancelled" for trial in loaded)
    done = sum(trial.status == "succeeded" for trial in loaded)
    excluded = sum(trial.set_aside == "excluded" for trial in loaded)
    trusted = sum(trial.verdict == "trusted" and trial.set_aside != "excluded" for trial in loaded)
    yield Tiles(
        {
            "Done": fmt.count(done),
            "Trusted": fmt.count(trusted, "good"),
            **({"Excluded": fmt.count(excluded, "warning")} if excluded else {}),
            "Failed": fmt.count(len(loaded) - done - cancelled, "bad"),
            "Cancelled": fmt.count(cancelled, "warning"),
            "Ended (UTC)": Cell(
                f"{in_utc(record.finished_at):%H:%M}", detail=f"{record.finished_at:%Y-%m-%d}"
            ),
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
    """Yields Cancel while the run is active, and otherwise Resume if there is a `campaign` to resume.

    Both call Airflow's API, so Airflow checks and records them.
    """
    if run is None:
        return
    runs = f"../api/v2/dags/{run.dag_id}/dagRuns"
    if run.is_active and run.run_id:
        if visitor.may("cancel", run.suite):
            yield Action("Cancel", "PATCH", f"{runs}/{quote(run.run_id, safe='')}", {"state": "failed"})
    elif campaign and visitor.may("resume", run.suite) and visitor.dag_of(run.suite):
        body = {"dag_run_id": run.resume_run_id, "logical_date": None, "conf": {"resume": campaign.id}}
        then = Link.to("campaign", dag=run.dag_id, run=run.resume_run_id)
        yield Action("Resume", "POST", runs, body, then=then)


@dataclass(frozen=True)
class _Lane:
    name: str
    done: int
    failed: list[Trial]
    to_come: int
    trial: Trial | None
    step: str | None
    ended_early: str | None


def _running_blocks(visitor: Visitor, run: Run, query: Query) -> Iterator[Block]:
    if run.error or run.campaign is None:
        yield Notice(run.error, "bad") if run.error else Notice("It is being planned.")
    if (campaign := run.campaign) is None or not run.progress:
        return
    lanes = [_lane(run, campaign, name) for name in campaign.lanes]
    busy = [lane for lane in lanes if lane.step]
    may_stop_early = campaign.experiment or not isinstance(campaign.suite.repetitions, int)
    to_come = fmt.count(sum(lane.to_come for lane in lanes))
    counts = {"Done": fmt.count(sum(lane.done for lane in lanes)), "Running": fmt.count(len(busy))}
    counts["To come"] = replace(to_come, detail="at most") if may_stop_early else to_come
    failed = [trial for lane in lanes for trial in lane.failed]
    yield Tiles(
        counts | {"Failed": fmt.count(len(failed), "bad"), "Time left": _time_left(run, campaign, lanes)}
    )
    if not any(lane.trial or lane.to_come for lane in lanes):
        yield Notice("Its trials have ended, and are being validated and loaded.")
    columns: Columns = {
        "Host": lambda lane: Cell(
            lane.name, link=Link.to("campaign", dag=run.dag_id, run=run.run_id, lane=lane.name)
        ),
        "Now": lambda lane: _doing(visitor, run, lane),
        "Done": lambda lane: fmt.count(lane.done),
        "Failed": lambda lane: fmt.count(len(lane.failed), "bad"),
        "To come": lambda lane: fmt.count(lane.to_come),
        "Trial": lambda lane: lane.trial and _trial_name(lane.trial),
    }
    caption = "Choose a host to see its output." if len(lanes) > 1 else None
    yield Table("lanes", "Hosts", lanes, columns, caption, most_shown=30)
    shown = next((lane for lane in busy if query.one("lane") in (None, lane.name)), None)
    if shown and shown.trial and shown.step and visitor.may("output", run.suite):
        output = "\n".join(visitor.log(shown.trial, shown.step)) or "None yet."
        yield Log(f"Output of {_trial_name(shown.trial)} on {shown.name}", output, folded=False)
    failure_columns: Columns = {
        "Trial": lambda trial: Cell(
            _trial_name(trial), link=Link.to("campaign", id=campaign.id, trial=trial.id)
        ),
        "Host": lambda trial: trial.lane,
    }
    yield Table("failed", "Failed so far", failed, failure_columns, "Choose one to see why.", most_shown=10)


def _lane(run: Run, campaign: Campaign, name: str) -> _Lane:
    progress, step = run.progress[name], run.steps.get(name)
    if campaign.experiment:
        done, left = len(progress.readings), campaign.trial_count - len(progress.readings)
    else:
        positions = [trial.position for trial in needed_trials(campaign, name, progress)]
        done = sum(position < progress.next_position for position in positions) - len(progress.waiting_for)
        left = len(progress.waiting_for) if progress.ended_early else len(positions) - done
    trial = awaited_trial(campaign, name, progress)
    ended = sorted(set(run.failed.get(name, ())) - set(progress.waiting_for))
    failed = [campaign.trial(name, position) for position in ended if position < progress.next_position]
    return _Lane(name, done - len(failed), failed, left - bool(step), trial, step, progress.ended_early)


def _trial_name(trial: Trial) -> str:
    case = case_name(None, trial.case.job.name, canonical_json(trial.case.parameters))
    if side := trial.side:
        case += f" at {fmt.with_short_hashes(side.name)}"
    return f"{case}, warm-up" if trial.set_aside == "warmup" else f"{case}, trial {trial.repetition}"


def _doing(visitor: Visitor, run: Run, lane: _Lane) -> Cell:
    if lane.trial is None:
        return Cell("stopped", tone="warning", detail=lane.ended_early) if lane.ended_early else Cell("")
    if lane.step is None and lane.name in run.waits_for:
        suite, dag_id, run_id = run.waits_for[lane.name]
        other = (
            {"See which": Link.to("campaign", dag=dag_id, run=run_id)}
            if visitor.may("results", suite)
            else {}
        )
        return Cell("Another campaign has the host.", more=other)
    if lane.step == "provision":
        last = "".join(visitor.log(lane.trial, lane.step)[-1:])
        if last.startswith(QUEUE_LOG_PREFIX):
            return Cell("in the queue", tone="warning", detail=last)
        if last.startswith("Waiting"):
            return Cell("waiting", tone="warning", detail=last)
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
