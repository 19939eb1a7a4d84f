import pynvml
import pytest

from benchfleet.trial.sensors.selection import open_gpus
from tests.fakes.amdsmi import fake_amdsmi
from tests.fakes.nvml import fake_nvml


@pytest.fixture
def nvidia(monkeypatch, tmp_path):
    def opened(*cards, init_error=None):
        fake_nvml(monkeypatch, cards, init_error)
        return open_gpus(tmp_path)

    return opened


@pytest.fixture
def amd(monkeypatch, tmp_path, nvidia):
    (tmp_path / "sys/class/kfd").mkdir(parents=True)

    def opened(*cards, lacking=()):
        fake_amdsmi(monkeypatch, cards, lacking)
        return nvidia(init_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    return opened
