"""Splitting a large warehouse into parts that can be analysed one after another."""

from collections import Counter
from typing import NamedTuple

from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.schema import job_versions, renamed_jobs

# An analysis holds about 2 KiB for each trial.
MOST_TRIALS = 50_000
# SQLite refuses a condition of a thousand terms.
MOST_TERMS = 200


class Job(NamedTuple):
    suite: str | None
    name: str


Part = dict[Job, dict[str, str]]
"""For each job, the version of its trials in each campaign."""


def parts(warehouse: Warehouse, suite: str | None) -> list[Part]:
    """Of one suite, or of everything. No answer looks beyond one job, under all its names."""
    query = job_versions.select()
    with warehouse.reading() as connection:
        rows = connection.execute(
            query if suite is None else query.where(job_versions.c.suite == suite)
        ).all()
        first_names = {Job(*job): first for *job, first in connection.execute(renamed_jobs.select())}
    wholes: dict[tuple[str | None, str], Part] = {}
    sizes: Counter[Job] = Counter()
    for campaign_id, own_suite, name, trials, version in rows:
        job = Job(own_suite, name)
        whole = wholes.setdefault((own_suite, first_names.get(job, name)), {})
        whole.setdefault(job, {})[campaign_id] = version
        sizes[job] += trials
    found: list[Part] = []
    for whole in wholes.values():
        joined = found[-1] | whole if found else {}
        if 0 < len(joined) <= MOST_TERMS and sum(sizes[job] for job in joined) <= MOST_TRIALS:
            found[-1] = joined
        else:
            found.append(whole)
    return found
