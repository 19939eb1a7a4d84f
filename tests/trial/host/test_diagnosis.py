import os
from pathlib import Path

from benchfleet.settings import Settings
from benchfleet.suite.fleet import Host
from benchfleet.trial.host.diagnosis import diagnose
from benchfleet.trial.host.tuning import Tuner
from benchfleet.trial.sensors.gpu import GpuSystem
from benchfleet.trial.sensors.rapl import READ_PERMISSION_REMEDY
from tests.fakes.gpus import LiveGpu
from tests.fakes.host_tree import ONE_PACKAGE, host_tree, write
from tests.fakes.sudo import verbs_run


def checks(root, system=None):
    system = system or GpuSystem()
    tuner = Tuner(root / "journal", root, lambda: system.gpus)
    found = diagnose(Settings(root, root, root), Host(allow=["turbo"]), system, tuner)
    return {check.name: check for check in found}


def test_it_says_what_works_and_only_reads(root, sudo):
    host_tree(root, rapl=ONE_PACKAGE)
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    found = checks(root, GpuSystem([LiveGpu(root)], "nvidia"))
    working = {"GPU 0", "CPU energy", "DRAM energy", "Privileged helper", "turbo", "Settings to put back"}
    assert {name for name, check in found.items() if check.ok} - {"Apptainer"} == working
    assert "fleet.yaml" in found["cpu_governor"].fix
    assert (verbs_run(sudo), {path: path.stat().st_mtime_ns for path in root.rglob("*")}) == ([], before)


def test_each_gap_has_its_fix(root, monkeypatch):
    def read_bytes(path):
        if path.name == "energy_uj":  # File modes don't stop root.
            raise PermissionError
        return path.read_text().encode()

    write(host_tree(root, rapl=ONE_PACKAGE) / "journal", '{"turbo": {"": "1"}}')
    (gpu := LiveGpu(root)).lost.touch()
    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    found = checks(root, GpuSystem([gpu], "nvidia"))
    assert found["CPU energy"].fix == READ_PERMISSION_REMEDY
    assert "NOPASSWD" in found["turbo"].fix
    assert found["GPU 0"].fix == "sudo nvidia-smi --gpu-reset -i 0"
    assert found["Settings to put back"].fix == "benchfleet restore"


def test_apptainer_is_looked_for_on_the_path(root, monkeypatch):
    host_tree(root)
    monkeypatch.setenv("PATH", str(root))
    assert "not on the PATH" in checks(root)["Apptainer"].detail
    (root / "apptainer").touch(0o755)
    assert checks(root)["Apptainer"].detail.startswith(f"{root}/apptainer")


def test_a_user_with_no_name_is_diagnosed_as_in_a_pod(root, monkeypatch):
    for name in ("LOGNAME", "USER", "LNAME", "USERNAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 1_000_680_000)
    assert "'#1000680000 ALL=" in checks(host_tree(root))["turbo"].fix
