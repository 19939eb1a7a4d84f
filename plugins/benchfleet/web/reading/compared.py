"""Choosing trials to compare when there are too many for one page."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import pandas as pd
import sqlalchemy as sa

from benchfleet.results.filters import Filter
from benchfleet.results.selection import Selection
from benchfleet.stats.compare.matching import COMES_WITH, ONLY_COMPARED_BY, SHORT_NAMES, UNSET, fields_of
from benchfleet.stats.trials import COLUMNS, ENVIRONMENT, HARDWARE, prepare_trials
from benchfleet.store.warehouse.schema import trials
from benchfleet.web.source import Source, narrowed, newest_first
from benchfleet.web.wording import SAMPLE_SOURCE, name_of_case

_COLUMNS = (*COLUMNS, "reasons_id")
_LIKELIEST = ("framework", "precision", "gpu_name", "batch_size", "gpu_count", "wrapper", "host")


@dataclass(frozen=True)
class Limits:
    """A side is the trials of one case and host that share a value. Each costs a test for every metric."""

    trials: int = 2000
    sides: int = 60
    sides_with_every_metric: int = 20
    campaigns: int = 8


@dataclass(frozen=True)
class Compared:
    selection: Selection
    narrowed_to: list[str]
    cut_at: datetime | None
    has_many_sides: bool


def fields_to_compare(source: Source, wanted: Filter, limits: Limits) -> dict[str, bool]:
    """Each field of the newest trials, the likeliest first, and whether it varies within a job."""
    results = source.newest(wanted, COLUMNS, limits.trials // 2)[0].trials
    if results.empty:
        return {}
    fields = fields_of(prepare_trials(_own_or_sample(results)))
    varies = (fields.groupby(["suite", "job"]).nunique() > 1).any().to_dict()
    known = [name for name in fields.columns if (fields[name] != UNSET).any()]
    parameters = [name for name in known if name not in COLUMNS]
    order = [*(name for name in _LIKELIEST if name in known), *parameters, "campaign_id", *known]
    return {name: bool(varies.get(name)) for name in order}


def trials_to_compare(
    source: Source, wanted: Filter, by: str, ignore: Sequence[str], limits: Limits
) -> Compared:
    """Narrows to the newest trial's job, host and case in turn, which keeps like trials together."""
    by, narrowed_to = SHORT_NAMES.get(by, by), []
    free = {by, *COMES_WITH.get(by, ()), *ignore}
    fields = [name for name in ("job", "host") if name not in free]
    if by in (*HARDWARE, *ENVIRONMENT, *ONLY_COMPARED_BY) and not ignore:
        fields.append("case_id")
    names = sa.select(*(trials.c[name] for name in ("suite", "job", "parameters", "host", "case_id")))
    with source.warehouse.reading() as connection:
        for field in (name for name in fields if len(wanted.values.get(name, ())) != 1):
            query = newest_first(names.where(*wanted.conditions(connection)))
            rows = connection.execute(query.limit(limits.trials + 1)).all()
            if len(rows) <= limits.trials and len(set(rows)) <= limits.sides:
                break
            value = getattr(rows[0], field) or "none"
            wanted = narrowed(wanted, **{field: [value]})
            narrowed_to.append(f"case {name_of_case(rows[0])}" if field == "case_id" else f"{field} {value}")
    selection, cut_at = source.newest(wanted, _COLUMNS, limits.trials)
    results = _own_or_sample(selection.trials)
    if by == "campaign_id":  # Every night adds another.
        ordered = results.sort_values("started_at", ascending=False)["campaign_id"].unique()
        if len(ordered) > (most := limits.campaigns):
            results = results[results["campaign_id"].isin(ordered[:most])]
            narrowed_to.append(f"the newest {most} campaigns")
    keys = list({"case_id", "host", by} & set(results.columns))
    has_many_sides = len(results.drop_duplicates(keys)) > limits.sides_with_every_metric
    selection.trials = results
    return Compared(selection, narrowed_to, cut_at, has_many_sides)


def _own_or_sample(results: pd.DataFrame) -> pd.DataFrame:
    """Beside a user's trials, the sample's would be unmarked points, and would move their adjusted p."""
    own = results[results["source"] != SAMPLE_SOURCE]
    return results if own.empty else own
