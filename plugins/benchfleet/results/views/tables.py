"""What a suite's own tables read: each case's newest campaign on each host, and MLPerf's scores."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
import sqlalchemy as sa

from benchfleet.results.filters import Filter
from benchfleet.results.selection import Selection
from benchfleet.results.views.trials import shortest_table
from benchfleet.results.views.view import View
from benchfleet.schema.metrics import Metric
from benchfleet.stats.compare.matching import SHORT_NAMES
from benchfleet.stats.groups import distinct_rows
from benchfleet.stats.trials import COLUMNS

SCORES = {
    metric.name: metric
    for metric in (
        Metric("score_minutes", "Score", "min", "lower"),
        Metric("score_energy_j", "System energy of the scored runs", "J", "lower"),
        Metric("score_gpu_energy_j", "GPU energy of the scored runs", "J", "lower"),
    )
}
"""The figures of the view `mlperf_scores`, which are of a case's campaign and not of one trial."""
RUN = ("campaign_id", "case_id", "host")
"""The columns that name one campaign's trials of one case on one host."""
MOST_CELLS = 1500
_MOST_CAMPAIGNS = 300  # SQLite refuses a condition of a thousand terms.


def newest_campaigns(view: View, wanted: Filter, fields: Sequence[str]) -> tuple[Selection, bool]:
    """Returns the trials of each case's newest campaign on each host, and whether there were too many.

    Each source has a newest campaign of its own, and so has each value of `fields`, such as a driver.
    Campaigns with no date count only where none has one, and then all of them do.
    """
    names = ["case_id", "host", "source", *(SHORT_NAMES.get(name, name) for name in fields)]
    table, conditions = shortest_table(view, wanted, *names)
    names = [name for name in dict.fromkeys(names) if name in table.c]
    keys = table.c[tuple(dict.fromkeys([*names, "campaign_id"]))]
    started_at = sa.func.max(table.c.started_at)
    newest_first = started_at.desc().nulls_last()
    place = sa.func.rank().over(partition_by=[table.c[name] for name in names], order_by=newest_first)
    runs = sa.select(*keys, started_at.label("at"), place.label("place")).where(*conditions).group_by(*keys)
    run = runs.subquery().c
    # Where some must be left out, those are the hosts that ran longest ago, and not half of each row.
    host_at = sa.func.max(run.at).over(partition_by=run.host)
    query = sa.select(*run[RUN]).where(run.place == 1).order_by(host_at.desc().nulls_last(), run.host)
    with view.results.warehouse.reading() as connection:
        query = query.order_by(run.at.desc().nulls_last(), run.case_id).limit(MOST_CELLS + 1)
        newest = list(map(tuple, connection.execute(query)))
    campaign_ids = list(dict.fromkeys(campaign_id for campaign_id, *_ in newest))
    is_cut = len(newest) > MOST_CELLS or len(campaign_ids) > _MOST_CAMPAIGNS
    wanted = wanted.narrowed(campaign_id=campaign_ids[:_MOST_CAMPAIGNS] or [""])
    selection = view.results.select(wanted, (*COLUMNS, "reasons_id"))
    kept, trials = set(newest[:MOST_CELLS]), selection.trials
    selection.trials = trials.loc[[run in kept for run in runs_of(trials)]].reset_index(drop=True)
    return selection, is_cut


def runs_of(trials: pd.DataFrame) -> list[tuple[Any, ...]]:
    """Returns each trial's values of `RUN`, with None for NULL."""
    numbers, runs = distinct_rows(trials, RUN)
    return [tuple(runs[number]) for number in numbers]


def read_scores(view: View, campaign_ids: Iterable[str]) -> dict[tuple[Any, ...], Any]:
    """Returns these campaigns' rows of `mlperf_scores` by `RUN`, with a column for each of `SCORES`."""
    query: Any = sa.select(
        *map(sa.column, (*RUN, "runs", "converged_runs", "void_reason")),
        (sa.column("score_s", sa.Double) / 60).label("score_minutes"),
        sa.column("energy_j").label("score_energy_j"),
        sa.column("gpu_energy_j").label("score_gpu_energy_j"),
    ).where(sa.column("campaign_id").in_(set(campaign_ids)))
    return {tuple(row[: len(RUN)]): row for row in view.rows(query.select_from(sa.table("mlperf_scores")))}
