"""What expectations found before, for trials with no record of whose expectations those were."""

import gzip
import zlib
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache

import sqlalchemy as sa

from benchfleet.quality.rules import NOT_VALIDATED, is_from_expectation
from benchfleet.schema.measurement import Finding, Measurement
from benchfleet.schema.raw_format import upgraded_finding
from benchfleet.store.raw import Store
from benchfleet.store.warehouse import schema
from benchfleet.store.warehouse.connection import Warehouse

# A corrected row of an import has the same id and other figures, and the old findings are not about it.
_FIGURES = tuple(column.name for column in schema.trials.c if isinstance(column.type, sa.Double))


class EarlierFindings:
    """The findings that expectations gave each trial the last time that it was loaded.

    The warehouse is read at once, because SQLite can't be read during a large load.
    """

    def __init__(self, warehouse: Warehouse, store: Store) -> None:
        self._store = store
        self._in_store = lru_cache(maxsize=1)(self._read_validated)
        self._findings: dict[str, list[Finding]] = defaultdict(list)
        self._figures: dict[str, int] = {}
        trials, findings = schema.trials, schema.DETAILS["findings"]
        query = (
            sa.select(findings, *(trials.c[name] for name in _FIGURES))
            .join(trials, trials.c.trial_id == findings.c.trial_id)
            .where(findings.c.verdict != "trusted")
            .where(findings.c.expectation_column.is_not(None) | (findings.c.code == NOT_VALIDATED))
            .order_by(findings.c.position)
        )
        with warehouse.reading() as connection:
            for row in connection.execute(query.execution_options(yield_per=2000)):
                self._findings[row.trial_id].append(Finding.model_validate(row, from_attributes=True))
                self._figures[row.trial_id] = _fingerprint(row)
            measured = sa.select(trials.c.campaign_id).where(trials.c.source == "benchfleet").distinct()
            self._loaded_campaigns = set(connection.scalars(measured))

    def of(self, trial: Measurement) -> list[Finding]:
        """Returns the trial's, from the warehouse or, if that lacks its campaign, from the store."""
        if trial.source != "benchfleet":
            is_same = trial.trial_id in self._figures and self._figures[trial.trial_id] == _fingerprint(trial)
            return self._findings[trial.trial_id] if is_same else []
        if trial.campaign_id in self._loaded_campaigns:
            return self._findings.get(trial.trial_id, [])
        return self._in_store(trial.campaign_id).get(trial.trial_id, [])

    def _read_validated(self, campaign_id: str) -> dict[str, list[Finding]]:
        """Returns, by trial id, the findings that the campaign's validation handed to its load."""
        by_trial: dict[str, list[Finding]] = defaultdict(list)
        for name in self._store.children(folder := f"campaigns/{campaign_id}"):
            if name.startswith("validated-"):
                with suppress(ValueError, EOFError, gzip.BadGzipFile, zlib.error):
                    for line in gzip.decompress(self._store.read(f"{folder}/{name}")).splitlines():
                        trial = Measurement.model_validate_json(line)
                        findings = map(upgraded_finding, trial.findings)
                        by_trial[trial.trial_id] += filter(is_from_expectation, findings)
        return {trial_id: list(dict.fromkeys(findings)) for trial_id, findings in by_trial.items()}


def _fingerprint(trial: object) -> int:
    return hash(tuple(getattr(trial, name) for name in _FIGURES))
