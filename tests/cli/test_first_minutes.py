"""What a bare install can run, and what it says of the rest."""

import json
import runpy
import subprocess
import sys
import time
from datetime import UTC, datetime
from itertools import accumulate, cycle
from pathlib import Path

import pytest

from benchfleet.campaign import planning
from benchfleet.campaign.specs import spec_of
from benchfleet.cli.plan import checked
from benchfleet.errors import BadInput
from benchfleet.schema.corrections import corrections_moving
from benchfleet.schema.metrics import METRICS
from benchfleet.settings import SHIPPED, Settings
from benchfleet.suite.placeholders import fill_command
from tests.trial.resources.conftest import Lab

NEXT_LETTER = SHIPPED / "include/workloads/next_letter.py"


@pytest.fixture
def bare(monkeypatch):
    monkeypatch.setattr(planning, "find_spec", lambda _: None)


def planned(suite, *assignments):
    return checked(suite, list(assignments))[-1]


def test_the_demo_leaves_out_what_is_not_installed_and_another_suite_names_its_extra(bare):
    campaign, [reason] = planning.without_missing_frameworks(planned("demo"))
    assert {case.job.name for case in campaign.cases} == {"next-letter"}
    assert "benchfleet[jax,pytorch]" in reason
    with pytest.raises(BadInput, match=r"benchfleet\[pytorch]"):
        planning.without_missing_frameworks(planned("resnet50"))


def test_the_demos_model_learns():
    command = [sys.executable, NEXT_LETTER, "--precision", "float32"]
    output = subprocess.check_output(command, env={"OPENBLAS_NUM_THREADS": "1"})
    reports = list(map(json.loads, output.splitlines()))
    assert [report["accuracy"] for report in reports if "accuracy" in report][-1] > 0.3


@pytest.mark.parametrize(
    ("step_s", "steps"), [(0.0002, 19200), (0.001, 2400), (0.005, 600), (0.01, 300), (0.025, 150), (1, 150)]
)
@pytest.mark.parametrize("busy_s", [0, 0.1], ids=["idle", "busy"])
def test_the_demo_trains_for_two_to_four_seconds_or_its_usual_steps(monkeypatch, step_s, steps, busy_s):
    choose = runpy.run_path(str(NEXT_LETTER))["steps_for_this_machine"]
    # The clock is read before and after each step, and another program delays two steps of three.
    readings_s = accumulate(cycle([0, step_s + busy_s, 0, step_s, 0, step_s + busy_s]))
    with monkeypatch.context() as patches:
        patches.setattr(time, "perf_counter", lambda: next(readings_s))
        assert choose() == steps


def test_both_of_the_demos_precisions_take_the_steps_that_were_chosen_once_for_the_host(tmp_path):
    lab, campaign = Lab(tmp_path), planned("demo")
    lab.values["workloads"] = str(NEXT_LETTER.parent)
    numbers = [number for number, case in enumerate(campaign.cases) if case.job.name == "next-letter"]
    first, second = (lab.provide(campaign, case=number) for number in numbers)
    assert [each.actions[0].detail.split(":")[0] for each in (first, second)] == ["made", "reused"]
    chosen = Path(first.values["length"], "steps")
    assert int(chosen.read_text()) >= 150

    chosen.write_text("3")
    for number, provided in zip(numbers, (first, second), strict=True):
        case = campaign.cases[number]
        output = subprocess.check_output(
            fill_command(case.job.command, case.values | lab.values | provided.values)
        )
        assert sum(json.loads(line).get("samples", 0) for line in output.splitlines()) == 3 * 512


def test_the_demos_longer_trials_are_benchfleets_own_change_and_so_raise_no_alert(tmp_path):
    campaign, settings, corrected = planned("demo"), Settings(tmp_path, SHIPPED / "include"), {}
    for position in range(4):
        spec = spec_of(campaign.trial("local", position), settings, datetime.now(UTC))
        corrected[spec.case.job.name] = corrections_moving(
            METRICS["duration_s"], spec.unmeasured("cancelled", "").corrections
        )
    assert corrected == {"next-letter": {"demo_steps_2"}, "lenet": set()}


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        ("models=mask_rcnn", {"mask_rcnn_2"}),
        ("models=gnmt data=/data", {"gnmt_padding_2"}),
        ("models=gnmt", set()),
        ("models=ncf data=/data", set()),
    ],
)
def test_a_model_s_other_work_is_benchfleets_own_change_too(tmp_path, assignments, expected):
    trial = planned("green-ai", *assignments.split()).trial("local", 0)
    spec = spec_of(trial, Settings(tmp_path, SHIPPED / "include"), datetime.now(UTC))
    assert corrections_moving(METRICS["duration_s"], spec.unmeasured("cancelled", "").corrections) == expected


def test_a_choice_is_taken_in_any_letter_case_and_stored_as_the_suite_spells_it():
    typed, spelt = (planned("green-ai", f"frameworks={name}") for name in ("pytorch", "PyTorch"))
    assert [case.id for case in typed.cases] == [case.id for case in spelt.cases]
    assert {case.parameters["framework"] for case in typed.cases} == {"PyTorch"}
