import re
from datetime import UTC, datetime

import yaml

from benchfleet.campaign.specs import spec_of
from benchfleet.quality.validator import Validator
from benchfleet.schema.measurement import Measurement
from benchfleet.settings import SHIPPED
from benchfleet.suite.campaign import TrialConfig
from benchfleet.suite.fleet import Fleet
from benchfleet.suite.suite import Suite
from benchfleet.trial import steps
from tests.fakes.host_tree import write
from tests.quality.verdicts import codes


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (SHIPPED / "docs" / page).read_text(), re.S)[1]


def test_the_example_model_and_its_suite(machine):
    write(machine.folder / "model.py", example("your-own-model.md", "python"))
    suite = Suite.model_validate(yaml.safe_load(example("your-own-model.md", "yaml")))
    config = TrialConfig(suite=suite.name, job=suite.jobs[0])
    planned = config.trial(machine.folder / "mine.yaml", Fleet(), "key", datetime.now(UTC), "manual")
    trial = steps.measure(machine.worker(), spec_of(planned, machine.settings, datetime.now(UTC)))
    assert [phase.phase for phase in trial.phases] == [
        "setup",
        "warmup",
        *["train", "evaluation"] * 2,
        "teardown",
    ]
    assert (trial.samples, trial.throughput_unit, trial.converged) == (10_000, "images/s", True)
    assert (trial.findings, 0 < trial.throughput <= 10_000) == ([], True)


def test_the_example_expectation(tmp_path):
    write(tmp_path / "expectations/accuracy.yaml", example("findings.md", "yaml"))
    names = {"trial_id": "t", "campaign_id": "c", "case_id": "c", "job": "resnet50", "status": "succeeded"}
    Validator(tmp_path).validate([trial := Measurement(**names, duration_s=9, accuracy=0.6)])
    assert codes(trial) == {"low_accuracy"}
