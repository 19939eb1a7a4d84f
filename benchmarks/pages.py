"""Times each results page on a million trials in a private PostgreSQL."""

import argparse
import math
import os
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
from fastapi.testclient import TestClient

from benchfleet.results.analysis import analyse
from benchfleet.results.migrate import migrate
from benchfleet.schema.raw_format import GPU_SAMPLES
from benchfleet.settings import SHIPPED, Settings
from benchfleet.store.raw import Store, trial_key
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.query import run_sql
from benchfleet.store.warehouse.schema import DETAILS
from benchfleet.web.app import create_app
from benchmarks.big_warehouse import PHASE_SHARES, SUITE, fill
from benchmarks.simulation import FIRST_NIGHT, NIGHTS
from tests.servers.postgres import Postgres

LIMIT_MS, REQUESTS = 1000, 5
TRIAL_S, TRIAL_GPUS, READINGS_PER_S = 3600, 8, 10


def urls(settings: Settings) -> dict[str, str]:
    """Also gives one trial a long timeline."""
    query = "SELECT campaign_id, trial_id, case_id FROM results WHERE job = 'model-00' LIMIT 1"
    campaign_id, trial_id, case_id = run_sql(Warehouse.of(settings), query)[1][0]
    store = Store.of(settings)
    store.write(f"{trial_key(campaign_id, trial_id)}/{GPU_SAMPLES}", _readings().to_parquet())
    with Warehouse.of(settings).writing() as connection:
        phases, phase_s = DETAILS["phases"], TRIAL_S / len(PHASE_SHARES)
        own = phases.update().where(phases.c.trial_id == trial_id)
        connection.execute(own.values(start_s=phases.c.position * phase_s, duration_s=phase_s))
    since = (FIRST_NIGHT + timedelta(days=NIGHTS - 60)).date()
    return {
        "Last night": "/",
        "Last night, one host": "/?host=gpu-00",
        "Last night, as CSV": "/?csv=cases",
        "The list of cases": "/history",
        "The list of cases, 60 nights": f"/history?since={since}",
        "A case's history, all hosts": f"/history?case={case_id}",
        "A case's history, one host": f"/history?case={case_id}&host=gpu-00",
        "Compare by framework": "/compare",
        "Compare one job by host": "/compare?by=host&job=model-00",
        "Compare by driver": "/compare?by=driver",
        "Compare by campaign": "/compare?by=campaign",
        "Fleet": "/fleet",
        "Fleet, 60 nights": f"/fleet?since={since}",
        "Prometheus": "/metrics",
        "A trial of an hour on 8 GPUs": f"/trial?id={trial_id}",
    }


def _readings() -> pd.DataFrame:
    ticks, gpus = np.indices((TRIAL_S * READINGS_PER_S, TRIAL_GPUS)).reshape(2, -1)
    noise = np.random.default_rng(2026).normal(1, 0.02, len(ticks))
    health = np.where(ticks % READINGS_PER_S == 0, noise, math.nan)
    readings = {"power_w": 600 * noise, "temp_c": 70 * health, "util_pct": 90 * health}
    return pd.DataFrame({"t_s": ticks / READINGS_PER_S, "gpu_index": gpus, **readings})


def measure(settings: Settings) -> bool:
    """Prints the figures, and returns whether they are within the limit."""
    within = True
    with TestClient(create_app(lambda: settings, lambda: None)) as client:
        for name, url in urls(settings).items():
            times_ms, cpu_ms = [], []
            for _ in range(REQUESTS):
                started_s, started_cpu_s = time.perf_counter(), time.process_time()
                client.get(url).raise_for_status()
                times_ms.append(1000 * (time.perf_counter() - started_s))
                cpu_ms.append(1000 * (time.process_time() - started_cpu_s))
            print(
                f"{name}: median {median(times_ms):.0f} ms, slowest {max(times_ms):.0f} ms, "
                f"{median(cpu_ms):.0f} ms of CPU outside PostgreSQL"
            )
            within &= median(times_ms) < LIMIT_MS
    print(f"load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} CPUs")
    return within


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=NIGHTS)
    nights = parser.parse_args().nights
    with tempfile.TemporaryDirectory(prefix="bf-") as folder, Postgres(Path(folder)) as server:
        settings = Settings(Path(folder), SHIPPED / "include", warehouse_url=server.new_database())
        warehouse = Warehouse.of(settings)
        migrate(warehouse)
        print(f"{fill(warehouse, nights=nights):,} trials", flush=True)
        analyse(warehouse, Store.of(settings), None, SUITE)
        if not measure(settings):
            raise SystemExit(f"a page took over {LIMIT_MS} ms")


if __name__ == "__main__":
    main()
