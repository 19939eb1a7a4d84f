import pynvml
import pytest

from benchfleet.trial.sensors.gpu import MIB, GpuLost, GpuSystem, Health, unlisted_bytes
from benchfleet.trial.sensors.selection import select_gpus
from tests.fakes.nvml import NvmlCard


def test_nvidia_readings_are_in_our_units_and_power_is_the_instant_one(nvidia):
    system = nvidia(NvmlCard("GPU-a", pids=(7,)), NvmlCard("GPU-old", instant_mw=None))
    new, old = system.gpus
    assert (system.driver_version, system.cuda_version) == ("580.65.06", "13.0")
    assert (new.power_w(), old.power_w(), new.energy_j()) == (250, 444, 1000)
    assert new.health() == Health(40, 90, 90, 2**30, None, 0, frozenset({7}), 0)


@pytest.mark.parametrize("missing", [None, "[N/A]", "[Not Supported]", 0x7FFFFFFFFFFFFFF0, 2**64 - 1])
def test_what_nvml_lacks_is_none(nvidia, missing):
    readings = dict.fromkeys(("average_mw", "energy_mj", "temp_c", "util_pct", "clock_events"), missing)
    [gpu] = nvidia(NvmlCard("GPU-a", instant_mw=None, **readings)).gpus
    health = gpu.health()
    assert {gpu.power_w(), gpu.energy_j(), health.temp_c, health.util_pct, health.clock_events} == {None}
    assert (gpu.totals().throttled_s, gpu.setting("gpu_clocks")) == (None, None)


def test_nvidia_slices_xids_and_lost_cards(nvidia):
    card = NvmlCard("GPU-b", slices=("MIG-1", "MIG-2"), xids=[48])
    system = nvidia(NvmlCard("GPU-a", lost=True), card)
    [gpu] = system.gpus
    assert (system.lost_indexes, gpu.info.index, gpu.info.mig_uuids) == ((0,), 1, ("MIG-1", "MIG-2"))
    assert gpu.totals().xids == (48,)
    card.lost = True
    with pytest.raises(GpuLost):
        gpu.power_w()


def test_a_card_that_is_kept_for_another_job_is_neither_lost_nor_counted(nvidia):
    system = nvidia(*(NvmlCard(f"GPU-{n}", bus=n + 1, is_forbidden=n in (0, 2)) for n in range(4)))
    assert (system.lost_indexes, system.problem) == ((), None)
    assert select_gpus(system, None, None, {}).ids == ["GPU-1", "GPU-3"]
    # Slurm, like CUDA, numbers only the cards that the job may open.
    second = select_gpus(system, 1, None, {"CUDA_VISIBLE_DEVICES": "1"})
    assert (second.ids, second.env()["CUDA_VISIBLE_DEVICES"]) == (["GPU-3"], "1")
    assert "no permission" in nvidia(NvmlCard("GPU-a", is_forbidden=True)).problem


@pytest.mark.parametrize("kind", [{"numa_node": 1}, {"name": "NVIDIA GH200 480GB"}, {"name": "NVIDIA GB200"}])
def test_memory_that_outlives_its_process_is_neither_use_nor_the_next_jobs_peak(nvidia, kind):
    [gpu] = nvidia(card := NvmlCard("GPU-a", used_mib=60_000, util_pct=0, **kind)).gpus
    assert (gpu.health().is_in_use, gpu.health().memory_bytes) == (False, None)
    card.pids = (7,)
    health = gpu.health()
    assert (health.is_in_use, health.memory_bytes, health.unlisted_bytes) == (True, 1015 * MIB, None)


def test_no_driver_is_no_problem_but_a_broken_one_is(nvidia):
    assert nvidia(init_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND) == GpuSystem()
    assert "mismatch" in nvidia(init_error=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH).problem


@pytest.mark.parametrize(
    "readings", [{"instant_mw": 1_500_000}, {"instant_mw": 0}, {"temp_c": 0}, {"used_mib": 81 * 1024}]
)
def test_an_impossible_reading_is_none(nvidia, readings):
    [gpu] = nvidia(NvmlCard("GPU-a", **readings)).gpus
    read = {"instant_mw": gpu.power_w(), "temp_c": gpu.health().temp_c, "used_mib": gpu.health().memory_bytes}
    assert {name for name, value in read.items() if value is None} == readings.keys()


@pytest.mark.parametrize(
    ("card", "pids", "unlisted_mib"),
    [
        ({"used_mib": 0}, set(), 0),
        ({"pids": (7,), "process_mib": 78_000, "used_mib": 78_400}, {7}, 0),
        ({"pids": (7,), "process_mib": 2800, "used_mib": 2800 + 527}, {7}, 527),
        ({"used_mib": 2800}, set(), 2800),
        ({"pids": (7,), "process_mib": None, "used_mib": 2800}, {7}, None),
        ({"graphics_mib": {3: 400, 4: 200}, "used_mib": 610}, set(), 0),
        ({"graphics_mib": {3: 3000}, "used_mib": 3010}, {3}, 0),
        ({"pids": (7,), "graphics_mib": {7: 400}, "used_mib": 400 + 527}, {7}, 527),
    ],
    ids=["idle", "full", "hidden", "none listed", "sizes withheld", "desktop", "renderer", "in both lists"],
)
def test_memory_is_accounted_for_by_the_listed_processes(nvidia, card, pids, unlisted_mib):
    health = nvidia(NvmlCard("GPU-a", **card)).gpus[0].health()
    assert (health.pids, health.unlisted_bytes) == (pids, unlisted_mib and unlisted_mib * MIB)


def test_memory_that_a_job_frees_between_two_readings_is_not_a_strangers():
    assert unlisted_bytes(7000 * MIB, [3000 * MIB], read_again=lambda: 3010 * MIB) == 0


def test_a_cards_power_limit_and_application_clocks(nvidia):
    [gpu] = nvidia(NvmlCard("GPU-a", limit_mw=312_500, application_mhz=(3201, 1980))).gpus
    assert (gpu.setting("gpu_power_limit"), gpu.setting("gpu_clocks")) == ("312.5", "3201,1980")


@pytest.mark.parametrize(
    ("first", "visible"),
    [
        ({"bus": 1}, "2,1"),
        ({"bus": 9}, "1,0"),
        ({"bus": 1, "lost": True}, "GPU-c,GPU-b"),
        ({"bus": 1, "slices": ("MIG-1",)}, "GPU-c,GPU-b"),
        ({"bus": 1, "mig_mode": True}, "GPU-c,GPU-b"),
    ],
)
def test_a_job_gets_numbers_only_where_cuda_counts_the_cards_as_we_do(nvidia, first, visible):
    system = nvidia(NvmlCard("GPU-a", **first), NvmlCard("GPU-b", bus=2), NvmlCard("GPU-c", bus=3))
    order = {} if "GPU" in visible else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    assert select_gpus(system, ["GPU-c", 1], None, {}).env() == {"CUDA_VISIBLE_DEVICES": visible, **order}


def test_the_numbers_that_a_worker_inherits_are_cudas(nvidia):
    system = nvidia(NvmlCard("GPU-a", bus=9), NvmlCard("GPU-b", bus=2))
    assert select_gpus(system, None, None, {"CUDA_VISIBLE_DEVICES": "0"}).ids == ["GPU-b"]
