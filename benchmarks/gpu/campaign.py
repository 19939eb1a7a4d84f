"""A shipped suite's trials by the host side alone, for a GPU's machine that has no Airflow or warehouse.

python benchmarks/gpu/campaign.py trials.tar.gz mlperf-ssd data=generated     on the GPU's machine
tar xf trials.tar.gz && benchfleet import measurement trials                  where benchfleet is installed

The host is not tuned, and each rest is as long as `--rest-s`. Verdicts and scores follow from the import.
"""

import argparse
import tarfile
from datetime import UTC, datetime
from pathlib import Path

from trials import fresh_worker

from benchfleet.campaign.specs import spec_of
from benchfleet.settings import SHIPPED
from benchfleet.suite.campaign import Campaign, CampaignRequest
from benchfleet.suite.files import read_suite
from benchfleet.suite.fleet import Fleet
from benchfleet.suite.job import Cooldown, Tuning
from benchfleet.trial import steps

COLUMNS = (
    *("model", "framework", "mode", "repetition", "status", "duration_s", "throughput", "gpu_energy_j"),
    *("accuracy", "converged", "time_to_target_s", "gpu_energy_to_target_j"),
)


def plan(name, variables, repetitions, rest_s=0):
    suite = read_suite(SHIPPED / f"include/suites/{name}.yaml")
    suite = suite.model_copy(update={"tuning": Tuning(), "cooldown": Cooldown(fixed_s=rest_s)})
    request = CampaignRequest(variables=variables, repetitions=repetitions)
    return Campaign.plan(suite, SHIPPED, Fleet(), request, str(variables), datetime.now(UTC), "manual")


def print_row(*cells):
    print("|", " | ".join(f"{cell:.5g}" if isinstance(cell, float) else str(cell) for cell in cells), "|")


def run(trials, path, columns):
    print_row(*columns, "findings")
    with fresh_worker() as worker:
        for trial in trials:
            spec = spec_of(trial, worker.settings, datetime.now(UTC))
            for step in ("provision", "drop_caches", "cooldown", "measure", "restore"):
                steps.run(step, worker, spec)
            measurement = worker.outbox.finished(spec.id)
            findings = [finding.code for finding in measurement.findings]
            print_row(
                *(getattr(measurement, name) for name in columns), measurement.status_reason or findings
            )
            # After each trial, so that a machine lost in the next one loses no more than that.
            with tarfile.open(path, "w:gz") as archive:
                archive.add(worker.outbox.folder, "trials")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("archive", type=Path)
    parser.add_argument("suite")
    parser.add_argument("variables", nargs="*", metavar="NAME=VALUE")
    parser.add_argument("--repetitions", type=int)
    parser.add_argument("--rest-s", type=float, default=0)
    flags = parser.parse_intermixed_args()
    variables = dict(pair.split("=", 1) for pair in flags.variables)
    run(plan(flags.suite, variables, flags.repetitions, flags.rest_s).trials("local"), flags.archive, COLUMNS)


if __name__ == "__main__":
    main()
