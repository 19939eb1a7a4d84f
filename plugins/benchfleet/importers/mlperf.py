"""MLPerf Training's `results/SYSTEM/BENCHMARK/result_*.txt`, with `scaling.json` and `power/` beside them."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from benchfleet.importers.base import (
    BadFile,
    ImportedTrial,
    ImportOptions,
    Messages,
    files_under,
    new_trial,
    read_lines,
)
from benchfleet.schema.event import Event
from benchfleet.schema.measurement import Epoch, Finding, Measurement
from benchfleet.trial.figures.findings import make_finding
from benchfleet.trial.parsers.mlperf import Entry, MlPerf, is_number, read_entries

_LOG_NAME = r"result.*\.(txt|log)"
_UNMETERED_SHARE = 0.05  # How much of a run may lack power readings.
# A meter's first and last readings can each miss the run's ends by one interval.
_UNMETERED_INTERVALS = 2


@dataclass
class _Run:
    """One attempt at an MLPerf run, as its log tells it."""

    path: Path
    settings: dict[str, Any] = field(default_factory=dict)
    """The first value of each key."""
    first_time: float | None = None
    start: float | None = None
    stop: float | None = None
    converged: bool = False
    evaluations: list[Event] = field(default_factory=list)
    attempts: int = 1
    """How many attempts its file holds."""


def read(path: Path, options: ImportOptions, messages: Messages) -> Iterator[ImportedTrial]:
    """Yields a trial for each result log. The logs of one folder are the repetitions of one case."""
    folders: dict[Path, list[_Run]] = defaultdict(list)
    for log in files_under(path, _LOG_NAME) if path.is_dir() else [path]:
        if log.parent.parent.name != "power":
            with messages.reading(log):
                run = _read_run(log)
                folders[log.parent].append(run)
    for folder, runs in folders.items():
        # A score without its factor would be wrong, so a bad scaling.json holds back the whole folder.
        with messages.reading(folder / "scaling.json"):
            yield from _trials(folder, runs, _scaling_factor(folder / "scaling.json"), messages)


def _read_run(path: Path) -> _Run:
    """Returns a log's first attempt that ended, or else its last. The logger appends each attempt."""
    attempts, parser = [_Run(path)], MlPerf()
    for number, entry in _entries_in(path):
        try:
            for event in parser.events_of(entry):
                if event.restart:
                    attempts.append(_Run(path))
                _add_event(attempts[-1], event)
        except ValueError as error:
            raise BadFile(path, number, error) from None
        attempt = attempts[-1]
        attempt.settings.setdefault(entry.key, entry.value)
        attempt.first_time = attempt.first_time or entry.time
        if "benchmark" in entry.metadata:
            attempt.settings.setdefault("submission_benchmark", entry.metadata["benchmark"])
    if not attempts[0].settings:
        raise BadFile(path, 1, "no line starts with :::MLLOG, :::MLL or :::MLPv0.5.0")
    run = next((attempt for attempt in attempts if attempt.stop), attempts[-1])
    # An attempt can log settings before the entry that shows it to be a new one.
    run.settings, run.attempts = attempts[0].settings | run.settings, len(attempts)
    return run


def _add_event(run: _Run, event: Event) -> None:
    if event.clock == "start":
        run.start = event.time
    elif event.clock == "stop":
        if run.start is None or event.time is None or event.time <= run.start:
            raise ValueError("run_stop has no run_start before it")
        run.stop, run.converged = event.time, bool(event.converged)
    elif event.accuracy is not None and math.isfinite(event.accuracy):
        run.evaluations.append(event)


def _scaling_factor(path: Path) -> float | None:
    if not path.exists():
        return None
    content = json.loads(path.read_bytes())
    factor: Any = content.get("scaling_factor") if isinstance(content, dict) else None
    if not is_number(factor) or not 0 < factor < math.inf:
        raise ValueError(f"scaling_factor is {factor!r}; expected a number above 0")
    return float(factor)


def _trials(
    folder: Path, runs: list[_Run], scaling_factor: float | None, messages: Messages
) -> Iterator[ImportedTrial]:
    # A folder is one case, though a run that died early logs none of its settings.
    settings = {key: value for run in reversed(runs) for key, value in run.settings.items()}
    job = str(settings.get("submission_benchmark") or folder.name)
    versions = re.findall(r"v\d+\.\d+", str(folder))
    global_batch, local_batch = settings.get("global_batch_size"), settings.get("local_batch_size")
    # A benchmark's name outlives its model: `ssd` became RetinaNet.
    parameters = {"version": versions[-1] if versions else None, "global_batch_size": global_batch}
    in_layout = folder.parent.parent.name == "results" or folder.name == job
    host = folder.parent.name if in_layout else settings.get("submission_platform")
    power_logs = {run.path: files_under(folder / "power" / run.path.stem, r".*\.(txt|log)") for run in runs}
    nodes = max(map(len, power_logs.values()))
    for repetition, run in enumerate(runs, 1):
        with messages.reading(run.path):
            trial = new_trial(
                "mlperf",
                [run.path.stem, run.first_time, run.start, run.stop, run.settings.get("seed")],
                job,
                parameters,
                suite="mlperf-ssd" if job == "ssd" else "mlperf",
                model=job,
                mode="train",
                host=host,
                repetition=repetition,
                batch_size=local_batch,
                scaling_factor=scaling_factor,
                **_outcome(run),
            )
            if run.attempts > 1:
                which = "the first that ended" if run.stop else "the last"
                evidence = f"The log holds {run.attempts} attempts. The figures are those of {which}."
                trial.findings.append(make_finding("job_restarted", evidence))
            _add_energy(trial, power_logs[run.path], nodes, messages)
            files = {"output.log": run.path} | {f"power-{log.name}": log for log in power_logs[run.path]}
            yield ImportedTrial(trial, files, folder)


def _outcome(run: _Run) -> dict[str, Any]:
    started = run.start or run.first_time
    target = run.settings.get("eval_target")
    by_epoch = {event.epoch: event.accuracy for event in run.evaluations if event.epoch is not None}
    fields = {
        "started_at": datetime.fromtimestamp(started, UTC) if started else None,
        "converged": run.converged,
        "target_accuracy": target if is_number(target) else None,
        "accuracy": run.evaluations[-1].accuracy if run.evaluations else None,
        "epochs": [Epoch(epoch=epoch, accuracy=accuracy) for epoch, accuracy in by_epoch.items()],
    }
    if run.start is None or run.stop is None:
        reason = "The log ends without run_stop."
        unmeasured = dict.fromkeys(("duration_s", "time_to_target_s"), reason)
        return fields | {"status": "failed", "status_reason": reason, "unmeasured": unmeasured}
    run_s = round(run.stop - run.start, 6)  # A Unix time in a float has no more digits.
    fields |= {"status": "succeeded", "duration_s": run_s}
    if run.converged:
        return fields | {"time_to_target_s": run_s}
    reason, remedy = "The run stopped before it reached its target.", "It counts as the score's slowest run."
    finding = Finding(code="not_converged", verdict="suspect", evidence=reason, remedy=remedy)
    return fields | {"unmeasured": {"time_to_target_s": reason}, "findings": [finding]}


def _add_energy(trial: Measurement, logs: list[Path], nodes: int, messages: Messages) -> None:
    metered = [log for log in logs if not log.name.startswith("sw_")]
    if not metered or trial.duration_s is None:
        trial.unmeasured["system_energy_j"] = "The run has no power log, or no end."
        return
    if len(logs) < nodes:
        trial.unmeasured["system_energy_j"] = f"The run has {len(logs)} power logs, and others have {nodes}."
        return
    trial.unmeasured["system_energy_j"] = "A power log of the run can't be read."
    with messages.reading(logs[0].parent):
        try:
            trial.system_energy_j = sum(node_energy_j(log, trial.duration_s) for log in metered)
        except _PartlyMetered as error:
            trial.unmeasured["system_energy_j"] = str(error)
    if metered != logs and trial.system_energy_j is not None:
        evidence = "The switches' power logs hold estimates, and only the nodes' metered energy is counted."
        remedy = "Expect MLPerf's published energy to be higher by that estimate."
        trial.findings.append(
            Finding(code="switches_left_out", verdict="trusted", evidence=evidence, remedy=remedy)
        )


class _PartlyMetered(Exception):
    """A power log covers too little of its run to be scaled to the whole."""


def _entries_in(path: Path) -> Iterator[tuple[int, Entry]]:
    for number, line in enumerate(read_lines(path), 1):
        try:
            yield from ((number, entry) for entry in read_entries(line))
        except ValueError as error:
            raise BadFile(path, number, error) from None


def node_energy_j(path: Path, run_s: float) -> float:
    """Returns a node's energy over a run by MLPerf's formula: its power log's, scaled to `run_s`."""
    start_s = stop_s = None
    efficiency, readings, number = 1.0, [], 1
    for number, entry in _entries_in(path):
        if entry.key == "power_measurement_start":
            if start_s and readings and entry.time and entry.time >= readings[-1][0] > start_s:
                raise _PartlyMetered(f"{path.name} holds more than one measurement.")
            start_s = start_s or entry.time
        elif entry.key == "power_measurement_stop":
            stop_s = stop_s or entry.time
        elif entry.key in ("power_reading", "conversion_eff"):
            if not is_number(entry.value) or not 0 <= entry.value < math.inf:
                raise BadFile(path, number, f"{entry.key} is {entry.value!r}; expected a number")
            if entry.key == "conversion_eff":
                efficiency = entry.value
            elif entry.time is None:
                raise BadFile(path, number, "power_reading has no time")
            else:
                readings.append((entry.time, entry.value))
    if start_s is None:
        raise BadFile(path, number, "the log ends without a power_measurement_start")
    readings = sorted((reading for reading in readings if reading[0] > start_s), key=lambda pair: pair[0])
    if not readings:
        raise BadFile(path, number, "the log has no power_reading after power_measurement_start")
    first_s, last_s = readings[0][0], readings[-1][0]
    # Some logs give the stop in another unit than the readings, which puts it long before or after them.
    if stop_s is None or not first_s <= stop_s <= last_s + (last_s - start_s):
        stop_s = last_s
    readings = [reading for reading in readings if reading[0] <= stop_s]
    intervals_s = [end - begin for begin, end in pairwise([start_s, *(time_s for time_s, _ in readings)])]
    slack_s = _UNMETERED_INTERVALS * median([interval_s for interval_s in intervals_s if interval_s])
    metered_s = sum(min(interval_s, max(slack_s, _UNMETERED_SHARE * run_s)) for interval_s in intervals_s)
    span_s = max(run_s, stop_s - start_s)
    if span_s - metered_s > max(min(slack_s, span_s / 4), _UNMETERED_SHARE * span_s):
        raise _PartlyMetered(f"{path.name} has readings for {metered_s:.0f} s of {span_s:.0f} s.")
    # MLPerf's formula counts the time after the last reading as 0 W, which is fair only if it is short.
    if stop_s - readings[-1][0] > slack_s:
        stop_s = readings[-1][0]
    energy_j = sum(power_w * time_s for (_, power_w), time_s in zip(readings, intervals_s, strict=True))
    return energy_j * run_s / (stop_s - start_s) * efficiency
