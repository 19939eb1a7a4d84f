from types import MappingProxyType

import pytest

from benchfleet.suite.job import GpuClocks, Tuning
from benchfleet.trial.host import helper
from benchfleet.trial.host.tuning import Tuner, run_as_root
from benchfleet.trial.sensors.gpu import GpuInfo
from tests.fakes.gpus import gpu_uuid
from tests.fakes.host_tree import CPUS, governors_of, host_tree, write
from tests.fakes.sudo import commands_run, verbs_run

CPU_TUNING = Tuning(cpu_governor="performance", turbo=False)
CLOCKS = Tuning(gpu_clocks_mhz=GpuClocks(memory=3201, graphics=1410))
MIXED = ["powersave", "performance", "schedutil"]


class TunableGpu:
    """Its power limit is the last that the helper set, if it obeys."""

    DEFAULTS = MappingProxyType({"gpu_power_limit": "700", "gpu_persistence": "0"})

    def __init__(self, index, sudo, obeys=True):
        self.info, self._sudo, self._obeys = GpuInfo(gpu_uuid(index), index), sudo, obeys

    def setting(self, name):
        limits = [verb[2] for verb in verbs_run(self._sudo) if verb[:2] == [name, self.info.uuid]]
        return limits[-1] if limits and self._obeys else self.DEFAULTS.get(name)


def tuner(root, *gpus):
    return Tuner(root.parent / "journal.json", root, lambda: gpus)


@pytest.mark.parametrize("switch", ["intel_pstate/no_turbo", "cpufreq/boost"])
def test_settings_are_set_and_put_back_exactly(root, sudo, switch):
    host_tree(root, MIXED, turbo=None)
    write(root / CPUS / switch, on := str(int(switch == "cpufreq/boost")))
    assert all(action.done for action in tuner(root).apply(CPU_TUNING, ["cpu_governor", "turbo"], []))
    assert governors_of(root) == ["performance"] * 3
    assert (root / CPUS / switch).read_text() != on
    assert tuner(root).restore() == []
    assert (governors_of(root), (root / CPUS / switch).read_text(), tuner(root).journal()) == (MIXED, on, {})


def test_tuning_twice_still_restores_the_hosts_own_values(root, sudo):
    host_tree(root, MIXED)
    for governor in ("performance", "ondemand"):
        tuner(root).apply(Tuning(cpu_governor=governor), ["cpu_governor"], [])
    tuner(root).restore()
    assert governors_of(root) == MIXED


def test_nothing_is_touched_that_the_fleet_does_not_allow(root, sudo):
    actions = tuner(host_tree(root)).apply(CPU_TUNING, [], [])
    assert ([action.done for action in actions], verbs_run(sudo)) == ([False, False], [])


def test_what_could_not_be_put_back_stays_in_the_journal(root, sudo):
    tuner(host_tree(root, MIXED)).apply(CPU_TUNING, ["cpu_governor"], [])
    sudo.rename(away := sudo.with_name("away"))
    [problem] = tuner(root).restore()
    assert "password is required" in problem
    away.rename(sudo)
    assert (tuner(root).restore(), governors_of(root)) == ([], MIXED)


def test_only_the_jobs_gpu_is_set(root, sudo):
    gpus = tuner(host_tree(root), TunableGpu(0, sudo), TunableGpu(1, sudo))
    [action] = gpus.apply(Tuning(gpu_power_limit_w=300), ["gpu_power_limit"], [gpu_uuid(1)])
    assert (action.done, gpus.restore()) == (True, [])
    card = f"--id={gpu_uuid(1)}"
    assert commands_run(sudo) == [["nvidia-smi", card, f"--power-limit={watts}"] for watts in (300, 700)]


def test_a_setting_that_reads_back_wrong_is_not_done(root, sudo):
    gpus = tuner(host_tree(root), TunableGpu(0, sudo, obeys=False))
    [action] = gpus.apply(Tuning(gpu_power_limit_w=300), ["gpu_power_limit"], [gpu_uuid(0)])
    assert (action.done, action.detail) == (False, "Not set to 300: it reads back as 700")


def test_the_driver_is_kept_loaded_for_a_power_limit_where_that_is_allowed(root, sudo):
    gpus = tuner(host_tree(root), TunableGpu(0, sudo))
    gpus.apply(Tuning(gpu_power_limit_w=300), ["gpu_power_limit", "gpu_persistence"], [gpu_uuid(0)])
    gpus.restore()
    changes = ["--persistence-mode=1", "--power-limit=300", "--power-limit=700", "--persistence-mode=0"]
    assert [command[2] for command in commands_run(sudo)] == changes


def test_clocks_are_locked_where_the_driver_has_no_application_clocks(root, sudo):
    gpus = tuner(host_tree(root), TunableGpu(0, sudo))
    [action] = gpus.apply(CLOCKS, ["gpu_clocks"], [gpu_uuid(0)])
    assert (action.done, gpus.restore(), gpus.journal()) == (True, [], {})
    locks = ["--lock-gpu-clocks=1410,1410", "--lock-memory-clocks=3201,3201"]
    assert [command[2] for command in commands_run(sudo)] == [
        *locks,
        "--reset-gpu-clocks",
        "--reset-memory-clocks",
    ]


def test_a_lock_that_was_refused_leaves_nothing_to_put_back(root, sudo):
    gpus = tuner(host_tree(root), TunableGpu(0, sudo))
    sudo.unlink()
    assert (gpus.apply(CLOCKS, ["gpu_clocks"], [gpu_uuid(0)])[0].done, gpus.journal()) == (False, {})


def test_the_energy_preference_that_a_governor_overwrote_is_put_back(root, sudo):
    write(
        preference := host_tree(root) / CPUS / "cpu0/cpufreq/energy_performance_preference", "balance_power"
    )
    tuner(root).apply(Tuning(cpu_governor="performance"), ["cpu_governor"], [])
    write(preference, "performance")  # As amd-pstate does, which then refuses any other under this governor.
    assert tuner(root).cpu_settings()["cpu_energy_preference"] == "performance"
    assert (tuner(root).restore(), preference.read_text()) == ([], "balance_power")
    assert [verb[0] for verb in verbs_run(sudo)[-2:]] == ["cpu_governor", "cpu_energy_preference"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["reboot"],
        ["turbo"],
        ["turbo", "1\n"],
        ["cpu_governor", "performance", "0/../1"],
        ["cpu_energy_preference", "power", "0/../1"],
        ["gpu_unlock_clocks", "--help"],
        ["gpu_power_limit", "--help", "300"],
        ["mount", "/dev/../etc"],
        ["mount", "/dev/shm/image"],
    ],
)
def test_the_helper_refuses_anything_but_its_verbs(root, sudo, arguments):
    assert f"the verbs are {next(iter(helper.VERBS))}" in run_as_root(*arguments)
    assert commands_run(sudo) == []
