"""One monitor of the first GPU, in a process of its own. It prints `monitoring` once it runs."""

import os
import sys
import threading
import time
from pathlib import Path

EDGE_INTERVAL_S = 1.03


def sampler(folder):
    from benchfleet.clock import Clock
    from benchfleet.suite.job import Sampling
    from benchfleet.trial.sensors.sampler import Sampler
    from benchfleet.trial.sensors.selection import open_gpus

    first_gpu = open_gpus(Path("/")).gpus[0]
    running = Sampler([first_gpu], Path("/"), folder, Sampling(), Clock(), lambda _: "job")
    running.start()
    running.job_starts()
    return running


def sampler_phases(folder):
    """With a new phase about every second, at any point of the counter's tick, once its rhythm is learnt."""
    running = sampler(folder)
    for _ in range(5):
        time.sleep(0.23)
        running.edge()

    def start_phases():
        while True:
            time.sleep(EDGE_INTERVAL_S)
            running.edge()

    threading.Thread(target=start_phases, daemon=True).start()
    return running


def measure(folder):
    """The whole command, while its job sleeps."""
    os.environ["BENCHFLEET_HOME"] = str(folder / "home")
    os.dup2(1, 2)  # It shows the job's output on standard error.
    command = [sys.executable, "-m", "benchfleet", "measure", "--gpus", "0", "--out", str(folder / "out")]
    os.execv(sys.executable, [*command, "--", "sh", "-c", "echo monitoring; exec sleep 3600"])


def zeus(_, power_interval_s=0.1):
    """At the sampler's rates: power at 10 Hz, temperature at 1 Hz."""
    from zeus.monitor import PowerMonitor, TemperatureMonitor

    return PowerMonitor([0], update_period=power_interval_s), TemperatureMonitor([0])


def zeus_default(folder):
    """Left to itself, Zeus 0.16 infers a period of 0 and polls without rest."""
    return zeus(folder, power_interval_s=None)


def codecarbon(folder):
    from codecarbon import OfflineEmissionsTracker

    tracker = OfflineEmissionsTracker(country_iso_code="FRA", measure_power_secs=1, output_dir=str(folder))
    tracker.start()
    return tracker


MONITORS = {
    monitor.__name__: monitor
    for monitor in (sampler, sampler_phases, measure, zeus, zeus_default, codecarbon)
}

if __name__ == "__main__":
    kept_alive = MONITORS[sys.argv[1]](Path(sys.argv[2]))
    print("monitoring", flush=True)
    sys.stdin.read()
