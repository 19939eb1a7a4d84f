"""Putting the shipped sample into the store and the warehouse, and taking it out."""

import sqlalchemy as sa

from benchfleet.campaign.rebuild import stored_campaign
from benchfleet.ingest.pipeline import Ingest
from benchfleet.results.nightly import analyse
from benchfleet.schema.raw_format import MEASUREMENT_FILE
from benchfleet.settings import SHIPPED
from benchfleet.store.raw import Store
from benchfleet.store.warehouse import schema
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.web.simulated_nights import CAMPAIGN_ID, simulated_nights
from benchfleet.web.wording import SAMPLE_SOURCE

SAMPLE = SHIPPED / "include/sample"
"""Laid out as a store. `benchmarks/gpu/sample.py` makes it."""


def load_sample(ingest: Ingest) -> tuple[int, int]:
    """Returns how many trials the sample has, and how many are new."""
    shipped, store = Store(str(SAMPLE)), ingest.store
    for path in sorted(SAMPLE.glob("campaigns/**/*.*")):
        if path.name == MEASUREMENT_FILE:
            trial = shipped.read_measurement(path.parents[2].name, path.parent.name)
            # The files are as their host wrote them, and the Airflow that ran them is not the user's.
            trial.source, trial.airflow_path = SAMPLE_SOURCE, None
            store.write_measurement(trial)
        else:
            store.upload(path, path.relative_to(SAMPLE).as_posix())
    for trial in simulated_nights():
        store.write_measurement(trial)
    batches = (stored_campaign(name, store, ingest.warehouse, []) for name in _campaign_ids())
    tally = ingest.run(batches, suite=SAMPLE_SOURCE)
    return tally.verdicts.total(), tally.changed


def remove_sample(store: Store, warehouse: Warehouse) -> int:
    """From the store too, or a rebuild would bring it back. Returns how many trials there were."""
    trials = schema.trials
    with warehouse.writing() as connection:
        own = sa.select(trials.c.trial_id).where(trials.c.source == SAMPLE_SOURCE)
        found = connection.execute(own.add_columns(trials.c.campaign_id)).all()
        # A `sample` that was killed before its load has files and no rows.
        campaign_ids = {*(row.campaign_id for row in found), *_campaign_ids()}
        for table in (*schema.DETAILS.values(), trials):
            connection.execute(table.delete().where(table.c.trial_id.in_(own)))
        for table in (schema.campaigns, schema.stops, schema.case_statistics, schema.job_versions):
            connection.execute(table.delete().where(table.c.campaign_id.in_(campaign_ids)))
        for campaign_id in campaign_ids:
            store.delete_folder(f"campaigns/{campaign_id}")
    analyse(warehouse, store, None, SAMPLE_SOURCE)
    return len(found)


def _campaign_ids() -> list[str]:
    return [*Store(str(SAMPLE)).children("campaigns"), CAMPAIGN_ID]
