"""Stored trials' records of learning, and whether one trial learns as another does."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from benchfleet.errors import BenchfleetError
from benchfleet.results.raw_files import RawFiles
from benchfleet.results.results import Results
from benchfleet.schema.learning import LearningRecord
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.raw_format import PROBE_FILE
from benchfleet.stats.learning import compare_learning
from benchfleet.store.warehouse.schema import trials
from benchfleet.trial.figures.early_losses import probed_record
from benchfleet.trial.probe.folder import parse_ranks

_MOST_REPEATS = 3
_OF_THE_CODE = ("commits", "image_digest", "packages_sha256")


def learning_of(raw: RawFiles) -> LearningRecord | None:
    """Returns a stored trial's record of learning. An earlier version's trial has only the probe's log."""
    with suppress(OSError, ValueError, LookupError, TypeError, BenchfleetError):
        if record := raw.measurement().learning_record:
            return record
        with raw.open(PROBE_FILE) as file:
            return probed_record(parse_ranks(line.decode() for line in file))
    return None


def repeats_of(results: Results, trial: Any) -> list[LearningRecord]:
    """Returns the learning of a few other repetitions of a row of `results`, or else of the nights before."""
    same = ("case_id", "host", "status", "set_aside", "learning_steps")
    query = trials.select().where(
        trials.c.trial_id != trial.trial_id, *(trials.c[name] == getattr(trial, name) for name in same)
    )
    # An experiment runs one case at several commits.
    choices = [sa.and_(*(trials.c[name] == getattr(trial, name) for name in ("campaign_id", *_OF_THE_CODE)))]
    if trial.started_at and not trial.set_aside:
        choices.append(trials.c.started_at < trial.started_at)
    newest = query.order_by(trials.c.started_at.desc()).limit(_MOST_REPEATS)
    with results.warehouse.reading() as connection:
        rows = next(filter(None, (connection.execute(newest.where(choice)).all() for choice in choices)), ())
    return list(filter(None, (learning_of(RawFiles.of(results.store, row)) for row in rows)))


def why_learning_differs(
    baseline: Measurement, repeats: Sequence[LearningRecord], other: Measurement
) -> str | None:
    """Returns how the other trial's learning differs from the baseline's, or None unless it is shown to."""
    first, second = baseline.learning_record, other.learning_record
    # A learning run is set aside as a warm-up. It has other random numbers than any ordinary trial.
    if not (first and second) or (baseline.set_aside == "warmup") != (other.set_aside == "warmup"):
        return None
    comparison = compare_learning([first, *repeats], [second])
    return comparison.reason if comparison.verdict == "differs" else None
