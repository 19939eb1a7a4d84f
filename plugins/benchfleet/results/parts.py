"""Splitting a large warehouse into parts that can be analysed one after another."""

from collections.abc import Callable, Iterator
from multiprocessing.pool import ThreadPool
from typing import NamedTuple

import pandas as pd

from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.schema import job_versions, renamed_jobs

# An analysis holds about 2 KiB for each trial.
MOST_TRIALS = 50_000
# SQLite refuses a condition of a thousand terms.
MOST_TERMS = 200


class JobVersion(NamedTuple):
    """Of one job's trials in one campaign."""

    campaign_id: str
    suite: str | None
    job: str
    trials: int
    version: str


def versions_of(warehouse: Warehouse, suite: str | None) -> list[JobVersion]:
    """Of one suite, or of everything, by campaign. A suite's campaign ids are in time order."""
    query = job_versions.select().order_by(job_versions.c.campaign_id)
    with warehouse.reading() as connection:
        rows = connection.execute(query if suite is None else query.where(job_versions.c.suite == suite))
        return [JobVersion(*row) for row in rows]


def parts(warehouse: Warehouse, versions: list[JobVersion]) -> list[list[JobVersion]]:
    """No answer looks beyond one job, under all its names, so a job is never split."""
    with warehouse.reading() as connection:
        first_names = {(suite, job): first for suite, job, first in connection.execute(renamed_jobs.select())}
    jobs: dict[tuple[str | None, str], list[JobVersion]] = {}
    for one in versions:
        jobs.setdefault((one.suite, first_names.get((one.suite, one.job), one.job)), []).append(one)
    found: list[list[JobVersion]] = []
    room_for_trials = room_for_jobs = 0
    for own in jobs.values():
        trials, names = sum(one.trials for one in own), len({one.job for one in own})
        if trials > room_for_trials or names > room_for_jobs:
            found.append([])
            room_for_trials, room_for_jobs = MOST_TRIALS, MOST_TERMS
        found[-1] += own
        room_for_trials, room_for_jobs = room_for_trials - trials, room_for_jobs - names
    return found


def read_ahead(
    parts: list[list[JobVersion]], read: Callable[[list[JobVersion]], pd.DataFrame]
) -> Iterator[pd.DataFrame]:
    """Each part is read while the one before is analysed."""
    # Unlike an executor, this pool doesn't keep Ctrl-C waiting for a read.
    with ThreadPool(1) as reader:
        coming = (reader.apply_async(read, (part,)) for part in parts)
        following = next(coming, None)
        while following:
            trials, following = following.get(), next(coming, None)
            yield trials
