"""Nights whose news is known."""

from datetime import timedelta

from benchfleet.schema.measurement import Finding
from benchfleet.schema.outcome import Outcome
from benchfleet.store.warehouse.load import load_outcome
from tests.store.warehouse.trials import FIRST_NIGHT, history

JOBS = [f"model-{number}" for number in range(6)]


def found(code, verdict, evidence="Seen."):
    finding = Finding(code=code, verdict=verdict, evidence=evidence, remedy="Mend.")
    return {"verdict": verdict, "findings": [finding]}


def campaign(site, night, **fields):
    at = FIRST_NIGHT + timedelta(days=night)
    names = {"campaign_id": f"nightly-{night}", "suite": "nightly", "started_by": "scheduled"}
    times = {"started_at": at, "finished_at": at + timedelta(hours=1)}
    load_outcome(site.warehouse, Outcome(seed=1, **{"planned_trials": 3} | names | times | fields))


def slowdown_and_sick_host(jobs=JOBS, **fields):
    """40 nights of four hosts. All slow by 6% in night 21, and `d` by 15% more in night 34."""
    healthy = [100] * 21 + [106] * 19
    sick = [*healthy[:34], *[122] * 6]
    trials = [
        row
        for job in jobs
        for host in "abcd"
        for row in history(sick if host == "d" else healthy, host, job=job, gpu_name="H100", **fields)
    ]
    for row in trials:
        row.throughput, row.gpu_energy_j = 1000 / row.duration_s, 300 * row.duration_s
    return trials
