import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchfleet.schema.raw_format import decode, encode

SLOW_LOADER = str(Path(__file__).with_name("slow_loader.py"))


@pytest.fixture
def tune(tmp_path):
    # With no /proc under the host's root, a busy test machine can't make a trial suspect.
    (root := tmp_path / "empty-root").mkdir()
    env = os.environ | {"BENCHFLEET_HOME": str(tmp_path / "home"), "BENCHFLEET_HOST_ROOT": str(root)}

    def start(*arguments):
        command = [sys.executable, "-m", "benchfleet", "tune", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=tmp_path, env=env, text=True, **pipes)

    return start


@pytest.mark.heavy
@pytest.mark.xdist_group("experiments")
def test_it_speeds_up_a_slow_loader_rejects_a_shortcut_and_resumes(tune, tmp_path):
    arguments = ["--out", "out", "--gpus", "none", "--vary", "flag=,--shortcut", "--time-budget-s", "3000"]
    command = ["--", sys.executable, SLOW_LOADER, "{flag}"]
    with tune(*arguments, *command) as first:
        progress = [first.stderr.readline() for _ in range(3)]
        first.send_signal(signal.SIGINT)
        assert "To go on, give the same command again." in first.communicate()[1]
    assert first.returncode == 130 and "search    baseline: " in progress[1]
    baseline = min(tmp_path.glob("out/trials/*/measurement.json"), key=lambda path: path.stat().st_mtime)
    measured = baseline.read_bytes()

    with tune(
        *arguments, "--total-steps", "1e6", "--price-usd-per-hour", "2", "--format", "json", *command
    ) as second:
        printed, said = second.communicate()
    assert second.returncode == 0, said
    assert baseline.read_bytes() == measured
    winner, *others = json.loads(printed)
    assert winner["outcome"] == "recommended" and winner["ratio_low"] > 1.05
    assert "loader" in winner["changes"] and "flag" not in winner["changes"]
    assert [row["learning"] for row in others if row["changes"] == "flag=--shortcut"] == ["differs"]
    assert "Not recommended: flag=--shortcut. Its learning differs" in said
    assert "1,000,000 steps: " in said and " → $" in said and "num_workers" in said


@pytest.mark.xdist_group("experiments")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out out --vary n=1,2 -- true", "the command has no {n}"),
        ("--out out --metric cost -- true", "give --price-usd-per-hour"),
        ("--out .. -- true", "has other files"),
        ("-- python train.py", "tune --out DIR"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(tune, tmp_path, arguments, message):
    with tune(*arguments.split()) as process:
        assert message in process.communicate()[1]
    assert process.returncode == 2 and not (tmp_path / "out").exists()


@pytest.mark.xdist_group("experiments")
def test_a_script_may_be_mended_until_it_has_been_measured(tune, tmp_path):
    def said_after_writing(script):
        (tmp_path / "train.sh").write_text(script)
        with tune("--out", "out", "--gpus", "none", "--", "sh", "train.sh") as process:
            return "".join(process.communicate())

    assert "Can't tune it" in said_after_writing("exit 1")
    assert "Nothing to try" in said_after_writing("sleep 1")
    assert "before an edit; choose another folder" in said_after_writing("sleep 2")


@pytest.mark.xdist_group("experiments")
def test_only_a_larger_budget_repeats_a_trial_that_its_timeout_cut_off(tune, tmp_path):
    def ran(budget_s):
        options = ["--out", "out", "--gpus", "none", "--vary", "s=1,2", "--time-budget-s", budget_s]
        with tune(*options, "--", "sleep", "{s}") as process:
            return re.findall(r" s  search +([^:]+)", process.communicate()[1])

    def time_out(**columns):
        path.write_bytes(encode(stored[path].model_copy(update={"status": "timed_out"} | columns)))

    ran("300")
    stored = {path: decode(path.read_bytes(), "") for path in tmp_path.glob("out/trials/*/measurement.json")}
    [path] = (path for path in stored if json.loads(stored[path].parameters) == {"s": "2"})
    time_out(stopped_when_measured=True)
    assert ran("600") == []
    time_out(duration_s=100.1)
    assert (ran("300"), ran("600")) == ([], ["s=2"])


@pytest.mark.xdist_group("experiments")
def test_only_a_job_that_has_succeeded_before_gets_no_workers_for_the_compiler(tune, tmp_path):
    script = "sleep 1; echo ${TORCHINDUCTOR_COMPILE_THREADS-unset} >> {value}.txt"
    with tune("--out", "out", "--gpus", "none", "--vary", "value=a,b", "--", "sh", "-c", script) as process:
        process.communicate()
    threads = [(tmp_path / f"{value}.txt").read_text().split() for value in "ab"]
    assert [values[0] for values in threads] == ["unset"] * 2
    assert {value for values in threads for value in values[1:]} == {"1"}


@pytest.mark.xdist_group("experiments")
def test_its_trials_get_an_empty_cache_for_the_compiler_and_stale_ones_go(tune, tmp_path):
    (stale := tmp_path / "home/host/compiler-caches/earlier").mkdir(parents=True)
    os.utime(stale, (0, 0))
    with tune(
        "--out", "out", "--gpus", "none", "--", "sh", "-c", "sleep 1; echo $TORCHINDUCTOR_CACHE_DIR"
    ) as process:
        assert "Nothing to try" in process.communicate()[0]
    [output] = tmp_path.glob("out/trials/*/output.log")
    assert [Path(output.read_text().strip())] == list(stale.parent.iterdir()) != [stale]
