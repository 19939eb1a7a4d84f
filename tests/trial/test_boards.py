"""What whole trials record of the boards that they ran on."""

from dataclasses import replace

import pytest
from pytest import approx

from benchfleet.schema.measurement import Action
from benchfleet.schema.record import GpuRecord
from benchfleet.suite.job import Tuning
from benchfleet.trial import steps
from benchfleet.trial.measure import note_locked_clocks, unmet_tuning
from benchfleet.trial.node import Preparation
from benchfleet.trial.sensors.gpu import GpuSystem
from tests.quality.verdicts import codes


def using(*gpus):
    return "".join(f"echo $$ > {gpu.users}; " for gpu in gpus) + "sleep 0.5"


@pytest.mark.parametrize(
    ("indexes", "power_w", "shared"), [([0, 1], 490, False), ([0], 490, True), ([1], None, True)]
)
def test_two_dies_on_one_power_sensor(machine, indexes, power_w, shared):
    first, second = dies = [machine.add_gpu(power_w=490), machine.add_gpu(power_w=None)]
    first.info = replace(first.info, gpus_on_meter=2)
    second.info = replace(second.info, gpus_on_meter=2, metered_by=first.info.uuid)
    trial = machine.measure(using(*(dies[index] for index in indexes)), gpus=indexes)
    assert (trial.gpu_power_mean_w, trial.gpu_idle_power_w) == (power_w and approx(power_w, rel=0.2), power_w)
    assert ({gpu.shared for gpu in trial.gpus}, codes(trial)) == (
        {shared},
        {"gpu_shared"} if shared else set(),
    )
    assert [gpu.energy_j is None for gpu in trial.gpus] == [index == 1 for index in indexes]


def test_the_lowest_power_limit_and_clocks_are_recorded(machine):
    gpus = [machine.add_gpu(), machine.add_gpu()]
    for gpu, limit_w, clocks_mhz in zip(gpus, ("1000", "450"), ("3201,990", "3201,1980"), strict=True):
        gpu.setting_file("gpu_power_limit").write_text(limit_w)
        gpu.setting_file("gpu_clocks").write_text(clocks_mhz)
    trial = machine.measure(using(*gpus))
    assert (trial.gpu_power_limit_w, trial.gpu_clocks_mhz, codes(trial)) == (450, "3201,990", set())


def test_a_power_limit_that_changes_under_the_job_is_no_single_limit(machine):
    gpu = machine.add_gpu()
    (limit := gpu.setting_file("gpu_power_limit")).write_text("700")
    trial = machine.measure(f"echo 300 > {limit}; {using(gpu)}")
    assert (trial.gpu_power_limit_w, codes(trial)) == (None, {"gpu_setting_changed"})


@pytest.mark.parametrize("when", ["before", "job"])
def test_a_power_limit_that_was_set_and_then_lost(machine, when):
    gpu = machine.add_gpu()
    (limit := gpu.setting_file("gpu_power_limit")).write_text("300")
    unload = f"echo 700 > {limit}"
    job = {"before": [["sh", "-c", unload]]} if when == "before" else {}
    trial = machine.trial(f"{unload}; {using(gpu)}", suite={"tuning": {"gpu_power_limit_w": 300}}, **job)
    steps.provision(machine.worker(), trial)
    [lost] = [f for f in steps.measure(machine.worker(), trial).findings if f.code == "tuning_lost"]
    assert lost.evidence == "gpu_power_limit was set to 300, and the job met 700."


@pytest.mark.parametrize(
    ("memory_mhz", "graphics_mhz", "held"), [(3201, 1410, True), (3201, 1980, False), (2619, 1410, False)]
)
def test_locked_clocks_count_only_where_the_card_ran_at_them(memory_mhz, graphics_mhz, held):
    tuning = Tuning(gpu_clocks_mhz={"memory": 3201, "graphics": 1400})
    peaks = {"memory_clock_max_mhz": memory_mhz, "clock_max_mhz": graphics_mhz}
    cards = [GpuRecord(uuid="GPU-a", index=0, counter_tick_s=0.1, **peaks)]
    locked = Preparation(actions=[Action(action="gpu_clocks", done=True, detail="Locked.")])
    found = [finding.code for finding in unmet_tuning(tuning, locked, {}, cards)]
    note_locked_clocks(tuning, cards)
    assert (found, cards[0].steady_setting("gpu_clocks")) == (
        ([], "3201,1400") if held else (["tuning_lost"], None)
    )


def test_a_jobs_own_device_order_cannot_change_what_its_numbers_mean(machine):
    gpus = [machine.add_gpu(), machine.add_gpu()]
    system = GpuSystem(gpus, "nvidia", cuda_numbers={gpu.info.uuid: gpu.info.index for gpu in gpus})
    script = f"echo $CUDA_DEVICE_ORDER $CUDA_VISIBLE_DEVICES > seen; {using(gpus[1])}"
    trial = machine.trial(script, gpus=[1], env={"CUDA_DEVICE_ORDER": "FASTEST_FIRST"})
    steps.measure(machine.worker(find_gpus=lambda _: system), trial)
    assert (machine.folder / "seen").read_text() == "PCI_BUS_ID 1\n"
