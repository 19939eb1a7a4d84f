"""The shipped sample, a real GPU's trials and simulated nights: loading it, and taking it out."""

import random
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import product

import sqlalchemy as sa

from benchfleet.campaign.rebuild import stored_campaign
from benchfleet.ingest.pipeline import Ingest
from benchfleet.results.analysis import analyse
from benchfleet.results.filters import SAMPLE_SOURCE
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.raw_format import MEASUREMENT_FILE
from benchfleet.settings import SHIPPED
from benchfleet.store.raw import Store
from benchfleet.store.warehouse import schema
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.suite.case import case_id

_SIMULATED_CAMPAIGN = "sample-simulated-nights"
_LAST_NIGHT = datetime(2026, 12, 25, 2, tzinfo=UTC)
_NIGHTS, _HOSTS, _REPETITIONS = 30, 4, 3
_DURATIONS_S = {"simulated-vision": 60.0, "simulated-language": 140.0}
_NEW_DRIVER_NIGHTS, _SICK_NIGHTS, _SICK_HOST = 12, 6, 3
SAMPLE = SHIPPED / "include/sample"
"""The real trials, laid out as a store. `benchmarks/gpu/sample.py` makes them."""


def load_sample(ingest: Ingest) -> tuple[int, int]:
    """Copies the sample into the store and loads it. Returns how many trials it has, and how many are new."""
    shipped, store = Store(str(SAMPLE)), ingest.store
    for path in sorted(SAMPLE.glob("campaigns/**/*.*")):
        if path.name == MEASUREMENT_FILE:
            trial = shipped.read_measurement(path.parents[2].name, path.parent.name)
            # The files are as their host wrote them, and the Airflow that ran them is not the user's.
            trial.source, trial.airflow_path = SAMPLE_SOURCE, None
            store.write_measurement(trial)
        else:
            store.upload(path, path.relative_to(SAMPLE).as_posix())
    for trial in _simulated_nights():
        store.write_measurement(trial)
    batches = (stored_campaign(name, store, ingest.warehouse, []) for name in _campaign_ids())
    tally = ingest.run(batches, suite=SAMPLE_SOURCE)
    return tally.verdicts.total(), tally.changed


def remove_sample(store: Store, warehouse: Warehouse) -> int:
    """Deletes the sample from the warehouse and the store. Returns how many trials there were."""
    trials = schema.trials
    with warehouse.writing() as connection:
        sample_ids = sa.select(trials.c.trial_id).where(trials.c.source == SAMPLE_SOURCE)
        rows = connection.execute(sample_ids.add_columns(trials.c.campaign_id)).all()
        # A `sample` that was killed before its load has files and no rows.
        campaign_ids = {*(row.campaign_id for row in rows), *_campaign_ids()}
        for table in (*schema.DETAILS.values(), schema.trial_metrics, trials):
            connection.execute(table.delete().where(table.c.trial_id.in_(sample_ids)))
        for table in (schema.campaigns, schema.stops, schema.case_statistics):
            connection.execute(table.delete().where(table.c.campaign_id.in_(campaign_ids)))
        for campaign_id in campaign_ids:
            store.delete_folder(f"campaigns/{campaign_id}")
    analyse(warehouse, store, None, SAMPLE_SOURCE)
    return len(rows)


def _campaign_ids() -> list[str]:
    return [*Store(str(SAMPLE)).children("campaigns"), _SIMULATED_CAMPAIGN]


def _simulated_nights() -> Iterator[Measurement]:
    """Yields made-up trials: a new driver slows every host by 6%, and later one host's cooling fails."""
    noise = random.Random(0)
    for nights_ago, host, job, repetition in product(
        range(_NIGHTS), range(1, _HOSTS + 1), _DURATIONS_S, range(1, _REPETITIONS + 1)
    ):
        has_new_driver = nights_ago < _NEW_DRIVER_NIGHTS
        is_sick = host == _SICK_HOST and nights_ago < _SICK_NIGHTS
        slowness = (1 + host / 100) * (1.06 if has_new_driver else 1) * (1.12 if is_sick else 1)
        duration_s = _DURATIONS_S[job] * slowness * noise.gauss(1, 0.008)
        yield Measurement(
            trial_id=f"{_SIMULATED_CAMPAIGN}-{_NIGHTS - nights_ago}-{host}-{job}-{repetition}",
            campaign_id=_SIMULATED_CAMPAIGN,
            case_id=case_id(SAMPLE_SOURCE, job, {}),
            source=SAMPLE_SOURCE,
            suite=SAMPLE_SOURCE,
            job=job,
            parameters="{}",
            host=f"sample-simulated-{host}",
            repetition=repetition,
            note="Simulated. Nothing was measured.",
            started_at=_LAST_NIGHT - timedelta(days=nights_ago, minutes=-10 * repetition),
            status="succeeded",
            gpu_name="Simulated GPU",
            gpu_count=1,
            driver_version="2.0" if has_new_driver else "1.0",
            duration_s=duration_s,
            throughput=100_000 / duration_s,
            throughput_unit="samples/s",
            gpu_energy_j=duration_s * noise.gauss(400, 3),
            gpu_temp_max_c=round(noise.gauss(82 if is_sick else 66, 0.7)),
        )
