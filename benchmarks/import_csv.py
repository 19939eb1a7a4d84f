"""Times `benchfleet import csv` on a made-up history: `python benchmarks/import_csv.py 200000 2000000`."""

import csv
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import count, islice, product
from pathlib import Path

COLUMNS = ("job", "framework", "host", "repetition", "started_at", "duration_s", "throughput", "gpu_energy_j")
NIGHT = list(product(range(10), ("pytorch", "jax"), range(4), range(1, 6)))


def write_history(path: Path, rows: int) -> None:
    """Ten jobs, two frameworks, four hosts and five repetitions a night, for as many nights as it takes."""
    noise, first_night = random.Random(0), datetime(2010, 1, 1, 2, tzinfo=UTC)
    trials = ((night, place, *trial) for night in count() for place, trial in enumerate(NIGHT))
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for night, place, job, framework, host, repetition in islice(trials, rows):
            started_at = first_night + timedelta(days=night, seconds=30 * place)
            duration_s = (20 + job) * noise.gauss(1, 0.01)
            metrics = (round(value, 3) for value in (duration_s, 50_000 / duration_s, 300 * duration_s))
            writer.writerow((f"job-{job}", framework, f"gpu-{host}", repetition, started_at, *metrics))


def time_import(rows: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        write_history(home / "history.csv", rows)
        env = {name: value for name, value in os.environ.items() if not name.startswith("BENCHFLEET_")}
        command = [str(Path(sys.executable).with_name("benchfleet")), "import", "csv", f"{home}/history.csv"]
        started_s = time.monotonic()
        process = subprocess.Popen(command, env=env | {"BENCHFLEET_HOME": folder}, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.monotonic() - started_s
        if status:
            sys.exit("the import failed")
        with closing(sqlite3.connect(home / "warehouse.db")) as warehouse:
            (loaded,) = warehouse.execute("SELECT COUNT(*) FROM results").fetchone()
    cpu_s, peak_mib = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    print(
        f"{rows:,} rows, {loaded:,} loaded: {wall_s:.1f} s, {cpu_s:.1f} s of CPU, {peak_mib:.0f} MiB at most",
        flush=True,
    )


if __name__ == "__main__":
    for argument in sys.argv[1:] or ["200000"]:
        time_import(int(argument))
