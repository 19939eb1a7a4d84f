"""Giving the trials of each imported folder their campaign."""

import json
from collections.abc import Sequence

from benchfleet.importers.base import ImportOptions
from benchfleet.schema.measurement import Measurement
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.load import loaded_rows
from benchfleet.suite.base import digest

_CASE = ("case_id", "job", "model", "parameters", "mode")


def place_in_campaign(trials: Sequence[Measurement], warehouse: Warehouse, options: ImportOptions) -> None:
    """A folder that was imported before keeps its campaign, though it has grown, moved or been renamed."""
    known = loaded_rows(warehouse, trials, "campaign_id", "host", "repetition", *_CASE)
    earlier = [known[trial.trial_id] for trial in trials if trial.trial_id in known]
    new_campaign_id = f"{trials[0].source}-{digest(trials[0].trial_id, 12)}"
    hosts = {trial.host: known[trial.trial_id]["host"] for trial in trials if trial.trial_id in known}
    cases = {
        trial.case_id: known[trial.trial_id]
        for trial in trials
        if trial.trial_id in known and _says_more(known[trial.trial_id]["parameters"], trial.parameters)
    }
    for trial in trials:
        before = known.get(trial.trial_id, {})
        trial.campaign_id = (before or next(iter(earlier), {})).get("campaign_id", new_campaign_id)
        trial.host = options.host or before.get("host") or hosts.get(trial.host) or trial.host
        if case := cases.get(trial.case_id):
            for name in _CASE:
                setattr(trial, name, case[name])
        if before and len(earlier) == len(trials):  # Part of a folder would count its trials from 1 again.
            trial.repetition = before["repetition"]


def _says_more(earlier: str, now: str) -> bool:
    """Folders' names hold parameters, which a copy elsewhere has lost."""
    before, after = json.loads(earlier), json.loads(now)
    return len(before) > len(after) and all(before.get(name) == value for name, value in after.items())
