"""The store's campaigns, as batches to ingest again."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from benchfleet.campaign.finish import count_usable, opening_outcome
from benchfleet.campaign.storage import read_campaign, read_outcome, unreadable_measurement
from benchfleet.errors import BadInput
from benchfleet.ingest.batch import Batch, stored_trials
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.outcome import Outcome
from benchfleet.schema.raw_format import DamagedFile, NewerFormat
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.load import not_yet_loaded


def stored_campaigns(store: Store, warehouse: Warehouse, problems: list[str]) -> Iterator[Batch]:
    """Yields `stored_campaign` of each campaign in the store."""
    return (stored_campaign(name, store, warehouse, problems) for name in store.children("campaigns"))


def stored_campaign(campaign_id: str, store: Store, warehouse: Warehouse, problems: list[str]) -> Batch:
    """Returns a campaign's stored trials as a batch. Files that can't be read are added to `problems`."""
    campaign = outcome = None
    try:
        with suppress(BadInput):  # A hand-written DAG has no campaign file.
            campaign = read_campaign(store, campaign_id)
            outcome = opening_outcome(campaign)
    except (DamagedFile, NewerFormat, ValueError) as error:
        problems.append(str(error))
    try:
        with suppress(FileNotFoundError):
            outcome = read_outcome(store, campaign_id)
    except (DamagedFile, NewerFormat, ValueError) as error:
        problems.append(str(error))
        outcome = None  # The warehouse may have the campaign's row from before the damage.
    trials, errors = stored_trials(store, campaign_id)
    problems += map(str, errors.values())
    if errors and campaign:
        # Stand-ins with no figures, for a warehouse that doesn't have the trial from before the damage.
        planned = filter(None, map(campaign.trial_named, errors))
        stand_ins = [unreadable_measurement(trial, errors[trial.id], store) for trial in planned]
        trials += not_yet_loaded(warehouse, stand_ins)
    close = partial(_recounted, outcome) if outcome else None
    return Batch.of_campaign(campaign_id, trials, close, just_measured=False)


def _recounted(outcome: Outcome, validated: Sequence[Measurement]) -> Outcome:
    if outcome.finished_at:
        outcome.usable_trials = count_usable(validated)
    return outcome
