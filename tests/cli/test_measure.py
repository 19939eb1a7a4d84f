import json
import os
import signal
import sys

import pynvml
import pytest

from benchfleet.cli.main import main
from benchfleet.schema.measurement import Result
from benchfleet.schema.raw_format import decode
from tests.fakes.host_tree import host_tree
from tests.fakes.nvml import NvmlCard, fake_nvml
from tests.quality.verdicts import codes


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def measure(tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BENCHFLEET_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("BENCHFLEET_HOST_ROOT", str(host_tree(tmp_path / "root")))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    fake_nvml(monkeypatch, [], init_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}

    def exit_code(*arguments):
        monkeypatch.setattr(sys, "argv", ["benchfleet", "measure", "--out", "out", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code

    yield exit_code
    for number, handler in handlers.items():
        signal.signal(number, handler)


def result(out):
    return decode((out / "measurement.json").read_bytes(), "measurement.json")


def test_it_writes_every_column_of_results(measure, out):
    assert measure("--", "sh", "-c", """sleep 1; echo '{"throughput": 5}'""") == 0
    written = json.loads((out / "measurement.json").read_text())
    assert written.keys() >= {*Result.model_fields, "findings"}
    assert (written["verdict"], written["throughput"], written["gpu_energy_j"]) == ("trusted", 5, None)
    assert written["unmeasured"]["gpu_energy_j"] == "This host has no GPU."
    assert measure("--", "true") == 2


def test_any_text_reaches_the_command_as_it_is(measure, out):
    texts = ["{python}", "{{x}}", "{{{y}}", "{", "", " a b ", "$HOME", "~", "--out", "é\n", "1.10", "\udcff"]
    assert measure("--", "printf", "[%s]", *texts) == 0
    assert (out / "output.log").read_bytes() == os.fsencode("".join(f"[{text}]" for text in texts) + "\n")


@pytest.mark.parametrize(
    ("arguments", "code", "status"),
    [
        (["--", "sh", "-c", "exit 7"], 1, "failed"),
        (["--timeout-s", "0.1", "--", "sleep", "600"], 1, "timed_out"),
        (["--", "sh", "-c", "kill -INT $PPID; sleep 600"], 130, "cancelled"),
    ],
)
def test_a_run_that_did_not_succeed_is_still_written(measure, out, arguments, code, status):
    assert measure(*arguments) == code
    assert (result(out).status, result(out).verdict) == (status, "rejected")


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["--", "no-such-command"],
        ["--parser", "guess", "--", "true"],
        ["--parser", "regex", "--", "true"],
        ["--timeout-s", "0", "--", "true"],
        ["--timeout-s", "nan", "--", "true"],
        ["--gpus", "3", "--", "true"],
    ],
)
def test_bad_input_runs_nothing(measure, out, arguments):
    assert (measure(*arguments), out.exists()) == (2, False)


def test_a_gpu_that_was_asked_for_and_never_used_is_rejected(measure, out, monkeypatch):
    fake_nvml(monkeypatch, [NvmlCard("GPU-a"), NvmlCard("GPU-b", energy_mj=None, util_pct=0)])
    assert measure("--gpus", "GPU-b", "--", "true") == 1
    trial = result(out)
    assert (trial.gpu_uuids, trial.gpu_idle_power_w) == ("GPU-b", 250)
    assert "gpu_unused" in codes(trial)


def test_a_full_out_folder_does_not_lose_the_measurement(measure, out, tmp_path, capsys):
    script = f"""sleep 1; ln -s /dev/full {out}/output.log; echo '{{"throughput": 5}}'"""
    assert measure("--", "sh", "-c", script) == 1
    [kept] = (tmp_path / "home/measured").iterdir()
    assert f"No space left on device. The whole trial is in {kept}" in capsys.readouterr().err
    assert (result(kept).throughput, result(kept).verdict) == (5, "trusted")
    assert (kept / "output.log").read_text() == '{"throughput": 5}\n'


SLOW_LOADER = """
import time, torch
class Rows(list):
    def __getitem__(self, index):
        time.sleep(0.05)
        return torch.ones(4)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for rows in torch.utils.data.DataLoader(Rows([0] * 99), batch_size=2):
    model(rows).sum().backward()
    optimizer.step()
"""


@pytest.mark.heavy
def test_it_says_what_became_of_each_speedup_and_ends_with_the_largest_part_of_a_step(measure, out, capsys):
    options = ["--apply", "tf32,fused_optimizer", "--stop-after-steps", "10"]
    assert measure(*options, "--", sys.executable, "-c", SLOW_LOADER) == 0
    said = capsys.readouterr().err
    assert "tf32 is not applicable: The model isn't on a GPU." in said and "SGD(..., fused=True)" in said
    assert "waiting for data. Try: --apply loader" in said.splitlines()[-1]
    trial = result(out)
    assert json.loads(trial.parameters) == {"probe.apply": "tf32,fused_optimizer"}
    assert trial.step_parts[0].share_pct == pytest.approx(trial.data_wait_pct, abs=0.1)
