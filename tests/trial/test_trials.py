"""Whole trials of real processes."""

import json
import os
import shutil

import pandas as pd
import pytest
from pytest import approx

from benchfleet.errors import BenchfleetError
from benchfleet.trial import steps
from benchfleet.trial.launch.process import ProcessRunner
from tests.fakes.gpus import FakeClock
from tests.fakes.host_tree import write
from tests.quality.verdicts import codes


def stored_text(machine):
    files = (path for path in machine.settings.home.rglob("*") if path.is_file())
    return b"".join(path.read_bytes() for path in files).decode(errors="replace")


def test_only_the_jobs_gpu_of_eight_counts_and_losing_another_changes_nothing(machine):
    gpus = [machine.add_gpu(power_w=100.0 * (index + 1)) for index in range(8)]
    gpus[0].users.write_text("1")
    script = f"echo $$ > {gpus[3].users}; echo $CUDA_VISIBLE_DEVICES; touch {gpus[5].lost}; sleep 1"
    trial = machine.measure(script, gpus=[3])
    assert (trial.status, trial.gpu_count, codes(trial)) == ("succeeded", 1, set())
    assert (trial.gpu_power_mean_w, trial.gpu_idle_power_w) == (approx(400, rel=0.2), 400)
    assert (machine.files(trial) / "output.log").read_text() == f"{gpus[3].info.uuid}\n"
    assert set(pd.read_parquet(machine.files(trial) / "gpu_samples.parquet").gpu_index) == {3}


def test_losing_the_jobs_own_gpu_fails_the_trial(machine):
    trial = machine.measure(f"touch {machine.add_gpu().lost}; sleep 60", gpus=1)
    assert (trial.status, trial.status_reason) == ("failed", "GPU 0 was lost: GPU is lost.")


def test_mig_slices_count_their_card_once(machine):
    gpu = machine.add_gpu(slices=("MIG-a", "MIG-b"))
    trial = machine.measure(f"echo $$ > {gpu.users}; echo $CUDA_VISIBLE_DEVICES", gpus=2)
    assert ([card.shared for card in trial.gpus], codes(trial)) == ([True], {"gpu_shared"})
    assert (machine.files(trial) / "output.log").read_text() == "MIG-a,MIG-b\n"


def test_a_job_that_falls_back_to_the_cpu_is_rejected(machine):
    machine.add_gpu()
    [finding] = machine.measure("true", gpus=1).findings
    assert (finding.code, finding.verdict) == ("gpu_unused", "rejected")


@pytest.mark.parametrize(
    ("environ", "found"),
    [("$BENCHFLEET_TRIAL_ID", set()), ("another", {"stranger_on_gpu"}), (None, {"gpu_processes_unknown"})],
)
def test_the_hosts_pids_are_looked_up_under_the_hosts_root(machine, environ, found):
    host_pid = 2**22 + 1  # Above any that this machine can have.
    process, script = machine.root / f"proc/{host_pid}", f"echo {host_pid} > {machine.add_gpu().users}"
    if environ:
        write(process / "cmdline", "python")
        script = f"printf BENCHFLEET_TRIAL_ID={environ} > {process}/environ; {script}"
    assert codes(machine.measure(script, gpus=1)) == found


def test_a_trial_waits_for_a_stranger_and_then_is_skipped(machine):
    machine.add_gpu().users.write_text("7")
    worker = machine.worker(clock=FakeClock())
    with pytest.raises(steps.TrialEnded, match="GPU 0 has process 7") as ended:
        steps.provision(worker, machine.trial("true", suite={"wait_for_gpus_s": 60}))
    assert (ended.value.measurement.status, worker.clock.now_s) == ("cancelled", 60)


def test_a_trial_goes_on_when_the_stranger_leaves(machine):
    (users := machine.add_gpu().users).write_text("7")
    worker = machine.worker(clock=FakeClock())
    worker.clock.sleep = lambda _: users.unlink()
    steps.provision(worker, machine.trial("true"))
    assert not users.exists()


@pytest.mark.parametrize(
    ("script", "status", "reason"),
    [
        ("echo no such layer >&2; exit 3", "failed", "Exited with 3. Its last line: no such layer"),
        ("kill -SEGV $$", "failed", "Killed by signal 11."),
        ("echo CUDA out of memory; exit 1", "out_of_memory", "Ran out of memory."),
        ("echo recovered from CUDA out of memory", "succeeded", ""),
    ],
)
def test_how_a_job_ended(machine, script, status, reason):
    trial = machine.measure(script)
    assert (trial.status, (trial.status_reason or "")[: len(reason)]) == (status, reason)
    assert len(pd.read_parquet(machine.files(trial) / "host_samples.parquet")) >= 2


def test_a_job_past_its_timeout_is_stopped(machine):
    trial = machine.measure("sleep 600", timeout_s=0.2)
    assert (trial.status, trial.exit_code) == ("timed_out", -15)


def test_losing_track_of_the_job_keeps_what_was_sampled(machine, monkeypatch):
    def lost(*_):
        raise BenchfleetError("the engine is lost")

    monkeypatch.setattr(ProcessRunner, "wait", lost)
    trial = machine.measure("sleep 600")
    assert (trial.status, trial.status_reason, trial.duration_s) == ("failed", "the engine is lost", None)
    assert set(trial.files) >= {"host_samples.csv", "output.log"}


def test_hooks_run_around_the_job_even_when_it_fails(machine):
    log = machine.folder / "order"
    hooks = {when: [["sh", "-c", f"echo {when} >> {log}"]] for when in ("before", "after")}
    hooks["after"].append(["false"])
    trial = machine.measure(f"echo job >> {log}; false", **hooks)
    assert (log.read_text().split(), codes(trial)) == (["before", "job", "after"], {"after_failed"})


def test_a_failing_before_hook_keeps_the_job_from_running(machine):
    trial = machine.measure("touch ran", before=[["false"]])
    assert (trial.status, (machine.folder / "ran").exists()) == ("failed", False)


def test_files_are_kept_up_to_their_limit(machine):
    script = 'cd "$1"; mkdir plots; echo a > plots/a.svg; head -c 2000 /dev/zero > big.pt'
    keep = {"keep": ["*.pt", "plots", "*.csv"], "keep_limit_mb": 0.001}
    trial = machine.measure(script, arguments=["{trial_dir}"], **keep)
    assert [name for name in trial.files if name.startswith("files/")] == ["files/plots/a.svg"]
    assert trial.findings[0].evidence == "nothing matches *.csv; big.pt (2,000 bytes) is past the limit."


def test_secrets_are_masked_in_kept_text_and_other_files_stay_whole(machine):
    machine.env["LOGIN"] = "hunter2"
    script = 'cd "$1"; echo "a: $LOGIN" > config.yaml; printf "\\0%s" "$LOGIN" > weights'
    trial = machine.measure(script, arguments=["{trial_dir}"], keep=["*"], secrets=["LOGIN"])
    files = next(machine.folder.rglob(f"{trial.trial_id}/files"))
    assert (files / "config.yaml").read_text() == "a: ***\n"
    assert (files / "weights").read_bytes() == b"\0hunter2"


def test_a_retry_starts_clean_beside_files_that_it_cannot_remove(machine, monkeypatch):
    worker, trial = machine.worker(), machine.trial('test -z "$(ls "$1")"', arguments=["{trial_dir}"])
    write(worker.trial_dir(trial.id) / "owned-by-root", "")
    monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)  # File modes don't stop root.
    assert steps.measure(worker, trial).status == "succeeded"


def test_a_wrapper_runs_the_job(machine):
    wrappers = {"marked": {"command": ["env", "ACCURACY=0.5"]}}
    trial = machine.measure("say accuracy=$ACCURACY", wrapper="marked", suite={"wrappers": wrappers})
    assert (trial.wrapper, trial.accuracy) == ("marked", 0.5)


def test_a_wrapper_gets_root_only_where_the_fleet_allows(machine):
    trial = machine.measure("true", wrapper="bpftrace")
    assert trial.status == "cancelled"
    assert "root_wrappers" in trial.status_reason


def test_a_root_wrapper_gives_the_job_its_environment_where_sudo_keeps_none(machine):
    write(sudo := machine.folder / "sudo", '#!/bin/sh\nshift; exec env -i SUDO_UID=7 "$@"')
    sudo.chmod(0o755)
    machine.env["PATH"] = f"{machine.folder}:{machine.env['PATH']}"
    suite, entry = {"wrappers": {"own": {"command": ["env"], "root": True}}}, {"allow": ["root_wrappers"]}
    trial = machine.measure(
        "say accuracy=0.$SUDO_UID$X", wrapper="own", env={"X": "5"}, suite=suite, entry=entry
    )
    assert trial.accuracy == 0.75


@pytest.mark.parametrize(
    "job",
    [
        {"arguments": ["--token=hunter2hunter2"]},
        {"before": [["sh", "-c", "echo $HF_TOKEN $API_KEY; false"]]},
        {"before": [["./hunter2hunter2"]]},
        {"after": [["./hunter2hunter2"]]},
        {"parser": {"file": "log"}, "before": [["sh", "-c", "cp $REPORT {trial_dir}/log"]]},
    ],
)
def test_secrets_are_stored_nowhere(machine, job):
    machine.env |= {"HF_TOKEN": "hunter2hunter2", "REPORT": str(machine.folder / "report")}
    machine.env["AIRFLOW__CORE__FERNET"] = "withheld"
    write(machine.folder / "report", json.dumps({"loss": "x" * 102 + "hunter2hunter2"}))
    script = "env; say framework_version=$HF_TOKEN; say loss=$API_KEY; echo $HF_TOKEN; false"
    assert machine.measure(script, env={"API_KEY": "swordfish-{repetition}"}, **job).status == "failed"
    assert [text for text in ("hunter2", "swordfish", "withheld") if text in stored_text(machine)] == []


def test_masking_does_not_change_what_a_job_reported(machine):
    machine.env |= {"DATABASE": "postgresql://user:123@db/x", "CREDENTIALS": '{\n"key": "abcdefgh"\n}'}
    trial = machine.measure("say throughput=1234")
    assert trial.throughput == 1234
    assert (machine.files(trial) / "output.log").read_text() == '{"throughput":"***4"}\n'


def test_the_worker_itself_is_a_stranger(machine):
    write(machine.root / f"proc/{os.getpid()}/cmdline", "python")
    trial = machine.measure(f"echo $$ {os.getpid()} > {machine.add_gpu().users}", gpus=1)
    assert [f"process {os.getpid()}," in finding.evidence for finding in trial.findings] == [True]
