"""The part of a campaign's page that it has while it runs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from benchfleet.backends.pool.allocations import QUEUE_LOG_PREFIX
from benchfleet.campaign.dispatch import awaited_trial, needed_trials
from benchfleet.suite.base import canonical_json
from benchfleet.suite.campaign import Campaign, Trial
from benchfleet.suite.names import case_name
from benchfleet.web.content import Block, Cell, Link, Log, Notice, Table, Tiles
from benchfleet.web.pages.tables import Columns
from benchfleet.web.query import Query
from benchfleet.web.visitor import Run, Visitor
from benchfleet.web.wording import count


@dataclass(frozen=True)
class _Lane:
    name: str
    done: int
    to_come: int
    trial: Trial | None
    step: str | None
    ended_early: str | None


def running_blocks(visitor: Visitor, run: Run, query: Query) -> Iterator[Block]:
    if (campaign := run.campaign) is None:
        yield Notice(run.error, "bad") if run.error else Notice("It is being planned.")
        return
    lanes = [_lane(run, campaign, name) for name in campaign.lanes]
    busy = [lane for lane in lanes if lane.step]
    may_stop_early = campaign.experiment or not isinstance(campaign.suite.repetitions, int)
    yield Tiles(
        {
            "Done": count(sum(lane.done for lane in lanes)),
            "Running": count(len(busy)),
            "To come": replace(
                count(sum(lane.to_come for lane in lanes)), detail="at most" if may_stop_early else None
            ),
            "Time left": _time_left(run, campaign, lanes),
        }
    )
    if not any(lane.trial or lane.to_come for lane in lanes):
        yield Notice("Its trials have ended, and are being validated and loaded.")
    columns: Columns = {
        "Host": lambda lane: Cell(
            lane.name, link=Link.to("campaign", dag=run.dag_id, run=run.run_id, lane=lane.name)
        ),
        "Done": lambda lane: count(lane.done),
        "To come": lambda lane: count(lane.to_come),
        "Trial": lambda lane: lane.trial and _name(lane.trial),
        "Now": lambda lane: _doing(visitor, lane),
    }
    yield Table(
        "lanes", "Hosts", lanes, columns, "Choose a host to see its output." if lanes[1:] else None, 30
    )
    shown = next((lane for lane in busy if query.one("lane") in (None, lane.name)), None)
    if shown and shown.trial and shown.step and visitor.may("output", run.suite):
        lines = visitor.log(shown.trial, shown.step)
        yield Log(
            f"Output of {_name(shown.trial)} on {shown.name}", "\n".join(lines) or "None yet.", folded=False
        )


def _lane(run: Run, campaign: Campaign, name: str) -> _Lane:
    known, step = run.progress[name], run.steps.get(name)
    if campaign.experiment:
        done, left = len(known.readings), campaign.trial_count - len(known.readings)
    else:
        positions = [trial.position for trial in needed_trials(campaign, name, known)]
        done = sum(position < known.next_position for position in positions) - len(known.waiting_for)
        left = len(known.waiting_for) if known.ended_early else len(positions) - done
    return _Lane(name, done, left - bool(step), awaited_trial(campaign, name, known), step, known.ended_early)


def _name(trial: Trial) -> str:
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
