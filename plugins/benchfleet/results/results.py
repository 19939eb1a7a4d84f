"""`benchfleet.Results`: the questions that the commands, the pages, the alerts and users' own code ask."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import pandas as pd

from benchfleet.results import rows
from benchfleet.results.filters import Filter, several
from benchfleet.results.migrate import open_warehouse
from benchfleet.results.raw_files import RawFiles
from benchfleet.results.reading import read_results
from benchfleet.results.selection import Selection
from benchfleet.results.timelines import lines_of_all_nodes
from benchfleet.results.vetting import read_references, vetting
from benchfleet.schema.measurement import Result
from benchfleet.settings import Settings
from benchfleet.stats.trials import COLUMNS
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.query import run_sql

Names = str | Sequence[str] | None


class Results:
    """The trials in a warehouse, and the answers about them, as DataFrames.

    The warehouse is at `url`, or else is the one that the commands use. Raw files come from their store.

    The filters are the commands': `suite`, `job`, `host`, `campaign`, `since`, `until`, and `where`, as in
    `where={"framework": "jax"}`. A list allows several values.
    """

    def __init__(self, url: str | None = None) -> None:
        settings = Settings.from_env()
        self.warehouse = open_warehouse(replace(settings, warehouse_url=url or settings.warehouse_url))
        self.store = Store.of(settings)

    @classmethod
    def of(cls, warehouse: Warehouse, store: Store) -> Self:
        """Returns the results of a warehouse that is already open."""
        results = cls.__new__(cls)
        results.warehouse, results.store = warehouse, store
        return results

    def trials(self, **filters: Any) -> pd.DataFrame:
        """Returns the rows of `results`, oldest first: suspect, excluded and sample trials too."""
        wanted = self.checked(Filter.of(**filters), may_be_empty=True)
        trials = read_results(
            self.warehouse, replace(wanted, without_sample=False), list(Result.model_fields), True
        )
        return trials.sort_values(["started_at", "trial_id"], ignore_index=True)

    def compare(
        self, by: str, *, baseline: object = None, metric: Names = None, ignore: Names = None, **filters: Any
    ) -> pd.DataFrame:
        """Returns the rows of `benchfleet compare`."""
        selection = self.select(self._checked(filters))
        chosen = None if baseline is None else str(baseline)
        return rows.comparisons(selection.compare(by, several(metric), chosen, several(ignore))).frame()

    def changes(self, *, metric: Names = None, least_pct: float = 1.0, **filters: Any) -> pd.DataFrame:
        """Returns the rows of `benchfleet changes`."""
        return rows.changes(self.select(self._checked(filters)).changes(several(metric), least_pct)).frame()

    def sick_hosts(self, *, least_pct: float = 3.0, least_c: float = 5.0, **filters: Any) -> pd.DataFrame:
        """Returns the rows of `benchfleet sick-hosts`."""
        return rows.sick_hosts(self.select(self._checked(filters)).sick_hosts(least_pct, least_c)).frame()

    def vet(self, *, metric: Names = None, **filters: Any) -> pd.DataFrame:
        """Returns the rows of `benchfleet vet`."""
        references = read_references(Settings.from_env().include)
        return vetting(self.select(self._checked(filters)), references, several(metric)).rows().frame()

    def timeline(self, trial_id: Names = None, **filters: Any) -> pd.DataFrame:
        """Returns every reading of these trials, by device and by seconds since the job's start."""
        chosen = self.trials(trial_id=trial_id, **filters).fillna({"raw_uri": "", "nodes": ""}).itertuples()
        lines = []
        for trial in chosen:
            raw = RawFiles.of(self.store, trial)
            if why := raw.why_missing(str(trial.raw_uri)):
                warnings.warn(why, stacklevel=2)
            lines.append((str(trial.trial_id), lines_of_all_nodes(self.warehouse, raw, trial)))
        return rows.readings(lines)

    def sql(self, query: str) -> pd.DataFrame:
        """Returns the rows of one SQL statement, which can only read."""
        return rows.Rows(*run_sql(self.warehouse, query)).frame()

    def select(self, wanted: Filter, columns: Sequence[str] = COLUMNS) -> Selection:
        """Returns a `Selection`, for benchfleet's own gates, alerts and pages, which need more than rows."""
        return Selection(self.warehouse, self.store, wanted, columns)

    def checked(self, wanted: Filter, may_be_empty: bool = False) -> Filter:
        """Returns `Filter.checked` for this warehouse."""
        with self.warehouse.reading() as connection:
            return wanted.checked(connection, may_be_empty)

    def _checked(self, filters: dict[str, Any]) -> Filter:
        return self.checked(Filter.of(**filters))
