"""One monitor at its defaults, in a process of its own, until its standard input closes."""

import os
import sys
import tempfile
from pathlib import Path


def benchfleet(folder):
    from benchfleet.clock import Clock
    from benchfleet.devices.discover import open_gpus
    from benchfleet.measure.sampler import Sampler
    from benchfleet.model.conditions import Sampling

    sampler = Sampler(open_gpus(Path("/")).gpus[:1], Path("/"), folder, Sampling(), Clock(), lambda _: "job")
    sampler.start()
    sampler.job_starts()
    return [sampler]


def zeus(_):
    from zeus.monitor import PowerMonitor, TemperatureMonitor

    return [PowerMonitor(gpu_indices=[0]), TemperatureMonitor(gpu_indices=[0])]


def codecarbon(folder):
    from codecarbon import OfflineEmissionsTracker

    tracker = OfflineEmissionsTracker(country_iso_code="FRA", measure_power_secs=1, output_dir=str(folder))
    tracker.start()
    return [tracker]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        monitors = {"benchfleet": benchfleet, "zeus": zeus, "codecarbon": codecarbon}[sys.argv[1]](
            Path(scratch)
        )
        print("monitoring", flush=True)
        os.read(0, 1)
        for monitor in monitors:
            monitor.stop()
