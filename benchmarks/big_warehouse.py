"""Times the example queries and a night's analysis on a million trials in a private PostgreSQL."""

import argparse
import gc
import io
import multiprocessing
import os
import re
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import sqlalchemy as sa

from benchfleet.results.analysis import analyse
from benchfleet.results.migrate import migrate
from benchfleet.schema.metrics import METRICS
from benchfleet.settings import SHIPPED, Settings
from benchfleet.stats.nights import is_unstable
from benchfleet.store.raw import Store
from benchfleet.store.warehouse import schema
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.query import run_sql
from benchfleet.store.warehouse.summaries import CASE_COLUMNS
from benchfleet.suite.base import canonical_json, digest
from benchfleet.suite.case import case_id
from benchmarks.simulation import FIRST_NIGHT, NIGHT_NOISE, NIGHTS, SLOW_FACTOR, SLOW_SHARE, TRIAL_NOISE
from tests.servers.postgres import Postgres

SUITE, REPETITIONS = "nightly", 3
FRAMEWORKS = ("pytorch", "jax", "tensorflow")
UNMEASURED = ("system_energy_j", "time_to_target_s", "gpu_energy_to_target_j", "co2_g")
PHASE_SHARES = {"setup": 0.1, "train": 0.85, "teardown": 0.05}
QUERY_LIMIT_MS, ANALYSIS_LIMIT_S, ANALYSIS_LIMIT_MIB = 200, 20, 500


def fill(
    warehouse: Warehouse,
    cases: int = 75,
    hosts: int = 50,
    nights: int = NIGHTS,
    seed: int = 2026,
) -> int:
    """Fills a migrated, empty PostgreSQL warehouse with one suite's nights. Returns the number of trials.

    After two thirds of them, a new driver slows every fifth case by 5% and the first host slows by 6%. One
    case's learning moves by 1%.
    """
    generator, planned = np.random.default_rng(seed), _planned(cases, hosts)
    nulls = {"usual": UNMEASURED, "no_dram": (*UNMEASURED, "dram_energy_j")}
    reasons = pd.concat(
        pd.DataFrame({"reasons_id": key, "metric": metrics, "reason": "There is nothing to read it from."})
        for key, metrics in nulls.items()
    )
    with warehouse.writing() as connection:
        _copy(connection, schema.null_reasons, reasons)
    for night in range(nights):
        trials = _night(planned, night, night >= 2 * nights // 3, generator)
        with warehouse.writing() as connection:
            for table, rows in {schema.trials: trials, **_details(trials)}.items():
                _copy(connection, table, rows)
    # Autovacuum would have done this as the nights went by.
    with warehouse.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.exec_driver_sql("VACUUM ANALYZE")
    return nights * len(planned)


def _planned(cases: int, hosts: int) -> pd.DataFrame:
    """What is the same every night, in the order in which trials finish."""
    rows = []
    for repetition, case, host in np.ndindex(REPETITIONS, cases, hosts):
        job, parameters = f"model-{case // 3:02}", {"framework": FRAMEWORKS[case % 3], "batch_size": 128}
        rows.append(
            {"case": case, "host_number": host, "repetition": repetition + 1, "job": job, "model": job}
            | {
                "case_id": case_id(SUITE, job, parameters),
                "parameters": canonical_json(parameters),
                **parameters,
            }
            | {"reasons_id": "no_dram" if host % 10 == 9 else "usual"}
            | {"host": f"gpu-{host:02}", "hostname": f"gpu-{host:02}.rack{host // 8}.example.org"}
            | {"gpu_uuids": f"GPU-{digest(host, 36)}", "packages_sha256": digest(case % 3, 64)}
            | {"gpu_name": "NVIDIA H100 80GB HBM3" if host % 2 else "NVIDIA A100-SXM4-80GB"}
        )
    host = {"cpu_name": "AMD EPYC 9554 64-Core Processor", "cpu_count": 128, "memory_bytes": 2**40}
    software = {"cuda_version": "12.8", "kernel": "6.8.0-52-generic", "python_version": "3.12.8"}
    job = {"mode": "train", "precision": "bf16", "wrapper": "none", "framework_version": "2.6.0+cu124"}
    methods = {"throughput_unit": "images/s", "throughput_method": "reported", "gpu_energy_method": "counter"}
    methods["learning_steps"] = "in probed steps 1-10"
    return pd.DataFrame(rows).assign(
        suite=SUITE,
        source="benchfleet",
        derived="{}",
        history_id=lambda rows: rows["case_id"],
        gpu_count=1,
        **host | software | job | methods,
    )


def _night(planned: pd.DataFrame, night: int, is_late: bool, generator: np.random.Generator) -> pd.DataFrame:
    count, case, host = len(planned), planned["case"], planned["host_number"]
    started_at = FIRST_NIGHT + timedelta(days=night)
    campaign_id = f"{SUITE}-{started_at:%Y%m%dT%H%M%S}"
    trial_ids = campaign_id + "-" + planned["host"] + "-" + pd.Series(range(count)).astype(str).str.zfill(6)

    def noise() -> np.ndarray:
        by_night = np.tile(generator.normal(0, NIGHT_NOISE, count // REPETITIONS), REPETITIONS)
        return 1 + by_night + generator.normal(0, TRIAL_NOISE, count)

    steps = np.where(is_late & (case % 5 == 0), 1.05, 1) * np.where(is_late & (host == 0), 1.06, 1)
    spikes = np.where(generator.random(count) < SLOW_SHARE, SLOW_FACTOR, 1)
    duration_s = (40 + case) * (1.5 - host % 2 / 2) * (1 + host % 9 / 100) * steps * spikes * noise()
    power_w, luck = 350 * noise(), generator.random(count)
    failed = luck < 0.01
    metrics = {name: generator.uniform(0.5, 1, count) for name in METRICS if name not in UNMEASURED} | {
        "duration_s": duration_s,
        "throughput": 100_000 / duration_s,
        "gpu_energy_j": power_w * duration_s,
        "gpu_power_mean_w": power_w,
        "gpu_temp_max_c": 68 * noise(),
        "cpu_energy_j": 150 * noise() * duration_s,
        "dram_energy_j": (20 * noise() * duration_s).mask(planned["reasons_id"] == "no_dram"),
        "learning": np.where(is_late & (case == 1), 4.04, 4) * (1 + (noise() - 1) / 300),
        "cost_usd": 2.5 * duration_s / 3600,
    }
    return planned.assign(
        trial_id=trial_ids,
        campaign_id=campaign_id,
        seed=night,
        started_at=started_at + pd.to_timedelta(np.arange(count) * 28_800 // count, unit="s"),
        status=np.where(failed, "failed", "succeeded"),
        status_reason=np.where(failed, "The job exited with code 1.", None),
        exit_code=failed.astype(int),
        verdict=np.select([failed, luck < 0.04], ["rejected", "suspect"], "trusted"),
        driver_version="570.86.15" if is_late else "550.144.03",
        image_digest=f"sha256:{digest(night // 30, 64)}",
        commits=canonical_json({"models": digest(night // 7, 40)}),
        raw_uri=f"s3://benchmarks/campaigns/{campaign_id}/trials/" + trial_ids,
        airflow_path="dags/benchfleet_trial_" + planned["host"] + "/runs/" + trial_ids + "/tasks/train",
        content_id=digest(night, 40),
        **{name: np.round(values, 6) for name, values in metrics.items()},
    )


def _details(trials: pd.DataFrame) -> dict[sa.Table, pd.DataFrame]:
    findings = trials[trials["verdict"] != "trusted"].assign(
        position=0,
        code=lambda rows: rows["verdict"].map({"rejected": "job_failed", "suspect": "gpu_throttled"}),
        evidence="The trial did not run as it should have: its raw files have the readings.",
        remedy="Read the job's output, and check the host's cooling and power supply.",
    )
    phases = pd.concat(
        (trials[["duration_s", "gpu_energy_j"]] * share).assign(
            trial_id=trials["trial_id"], position=n, phase=name
        )
        for n, (name, share) in enumerate(PHASE_SHARES.items())
    ).sort_index(kind="stable")
    as_gpu = {
        "gpu_uuids": "uuid",
        "gpu_name": "name",
        "gpu_energy_j": "energy_j",
        "gpu_temp_max_c": "temp_max_c",
    }
    campaign = trials.head(1).assign(
        finished_at=trials["started_at"].max(),
        started_by="scheduled",
        planned_trials=len(trials),
        usable_trials=(trials["verdict"] != "rejected").sum(),
    )
    return {
        schema.DETAILS["findings"]: findings,
        schema.DETAILS["phases"]: phases,
        schema.DETAILS["gpus"]: trials.rename(columns=as_gpu).assign(position=0, idle_power_w=70.0),
        schema.campaigns: campaign,
        schema.case_statistics: _statistics(trials),
    }


def _statistics(trials: pd.DataFrame) -> pd.DataFrame:
    """What loading would compute, for a whole night at once."""
    verdicts = trials["verdict"].to_numpy().reshape(REPETITIONS, -1)
    rows = trials[[name for name in CASE_COLUMNS if name in trials]].head(verdicts.shape[1])

    def trusted(metric: str) -> pd.DataFrame:
        return pd.DataFrame(trials[metric].to_numpy().reshape(verdicts.shape).T).where(
            verdicts.T == "trusted"
        )

    durations_s = trusted("duration_s")
    unstable = np.array([is_unstable(values) for values in durations_s.to_numpy().tolist()])
    names = {"duration_s": "duration_{}_s", "throughput": "throughput_{}", "cost_usd": "cost_{}_usd"}
    names |= {f"{part}_energy_j": f"{part}_energy_{{}}_j" for part in ("gpu", "cpu", "dram")}
    centres = {
        name.format(centre): getattr(trusted(metric), centre)(axis=1).mask(unstable)
        for metric, name in names.items()
        for centre in ("mean", "median")
    }
    return rows.assign(
        trials=REPETITIONS,
        trusted_trials=(verdicts == "trusted").sum(axis=0),
        suspect_trials=(verdicts == "suspect").sum(axis=0),
        unstable=unstable,
        duration_min_s=durations_s.min(axis=1),
        duration_max_s=durations_s.max(axis=1),
        duration_stdev_s=durations_s.std(axis=1),
        plain_case_id=rows["case_id"],
        history_id=rows["case_id"],
        night=0,
        **centres,
    )


def _copy(connection: sa.Connection, table: sa.Table, rows: pd.DataFrame) -> None:
    names, text = [name for name in rows.columns if name in table.columns], io.BytesIO()
    pyarrow.csv.write_csv(pa.Table.from_pandas(rows[names], preserve_index=False), text)
    statement = f"COPY {table.name} ({', '.join(names)}) FROM STDIN (FORMAT csv, HEADER)"
    with connection.connection.cursor().copy(statement) as copy:
        copy.write(text.getbuffer())


def timed_analysis(settings: Settings) -> tuple[float, float, float]:
    """Seconds, CPU seconds and the peak in MiB. It runs in a new process, so that filling doesn't count."""
    gc.set_threshold(700)  # Python's own, which `.ci/run` raises in its environment.
    started_s, started_cpu_s = time.perf_counter(), time.process_time()
    analyse(Warehouse.of(settings), Store.of(settings), lambda message: None, SUITE)
    # Unlike getrusage's peak, this one isn't inherited from the parent.
    peak_kib = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return time.perf_counter() - started_s, time.process_time() - started_cpu_s, peak_kib / 1024


def report_analysis(settings: Settings, name: str) -> tuple[float, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        analysis_s, cpu_s, peak_mib = pool.apply(timed_analysis, (settings,))
    print(
        f"{name}: {analysis_s:.1f} s ({cpu_s:.1f} s of CPU outside PostgreSQL), {peak_mib:.0f} MiB",
        flush=True,
    )
    return analysis_s, peak_mib


def measure(warehouse: Warehouse, settings: Settings) -> bool:
    """Prints the figures, and returns whether they are within the limits."""
    analysis_s, peak_mib = report_analysis(settings, "a night's analysis")
    print("changes:", run_sql(warehouse, "SELECT scope, COUNT(*) FROM changes GROUP BY scope")[1])
    print("sick hosts:", run_sql(warehouse, "SELECT host, COUNT(*) FROM sick_hosts GROUP BY host")[1])
    within = analysis_s < ANALYSIS_LIMIT_S and peak_mib < ANALYSIS_LIMIT_MIB
    for path in sorted((SHIPPED / "include/sql").glob("*.sql")):
        times_ms = []
        for _ in range(5):
            started_s = time.perf_counter()
            _, rows = run_sql(warehouse, path.read_text(encoding="utf-8"))
            times_ms.append(1000 * (time.perf_counter() - started_s))
        print(
            f"{path.stem}: {len(rows)} rows, median {median(times_ms):.0f} ms, slowest {max(times_ms):.0f} ms"
        )
        if path.stem.startswith(("case_", "host_", "night_", "trial_")):
            within &= median(times_ms) < QUERY_LIMIT_MS
    print(f"load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} CPUs")
    return within


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=NIGHTS)
    parser.add_argument("--seed", type=int, default=2026)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bf-") as folder, Postgres(Path(folder)) as server:
        settings = Settings(Path(folder), SHIPPED / "include", warehouse_url=server.new_database())
        warehouse, started_s = Warehouse.of(settings), time.perf_counter()
        migrate(warehouse)
        trials = fill(warehouse, nights=options.nights, seed=options.seed)
        print(f"filled with {trials:,} trials in {time.perf_counter() - started_s:.0f} s", flush=True)
        if not measure(warehouse, settings):
            raise SystemExit(
                f"over the limits: {QUERY_LIMIT_MS} ms a query, "
                f"{ANALYSIS_LIMIT_S} s and {ANALYSIS_LIMIT_MIB} MiB an analysis"
            )


if __name__ == "__main__":
    main()
