import threading
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from benchfleet.errors import BenchfleetError
from benchfleet.suite.job import Container
from benchfleet.trial.launch.base import Launch
from benchfleet.trial.launch.docker import (
    ContainerRunner,
    CpuCounter,
    Moment,
    container_environment,
    gpu_options,
    on_monotonic_clock,
    remove_containers,
)


class Job:
    def __init__(self, engine, folder, command, *, trial_id="trial", env=None, gpu_ids=(), **options):
        self.output = {"stdout": b"", "stderr": b""}
        self.spoke = threading.Event()
        (folder / "trial").mkdir(exist_ok=True)
        self.runner = ContainerRunner(
            Launch(
                trial_id, ["sh", "-c", command] if isinstance(command, str) else command, env or {}, folder
            ),
            Container(image=engine.image, **options),
            engine.client,
            trial_dir=folder / "trial",
            gpu_vendor="nvidia",
            gpu_ids=list(gpu_ids),
            host_root=Path("/"),
        )

    def start(self):
        self.runner.start(self._take)
        return self.runner

    def finish(self):
        ended = self.start().wait(60)
        self.runner.close()
        return ended

    def _take(self, stream, chunk):
        self.output[stream] += chunk
        self.spoke.set()


@pytest.fixture
def job(docker_engine, tmp_path):
    yield lambda command, **options: Job(docker_engine, tmp_path, command, **options)
    assert remove_containers(docker_engine.client, "trial") == 0


def test_output_exit_code_and_environment(job, monkeypatch):
    monkeypatch.setenv("WORKERS_OWN", "leaked")
    failing = job('echo "$TEXT|$WORKERS_OWN|$PYTHONUNBUFFERED"; echo bad >&2; exit 3', env={"TEXT": "a $(b)"})
    ended = failing.finish()
    assert failing.output == {"stdout": b"a $(b)||1\n", "stderr": b"bad\n"}
    assert (ended.code, ended.killed_for_memory) == (3, False)
    assert ended.started_s < ended.ended_s


def test_the_time_that_an_engine_takes_to_start_a_container_is_not_the_jobs(job, docker_engine, monkeypatch):
    slow, client = job("echo begun; sleep 2"), docker_engine.client
    start, inspect = client.start, client.inspect_container
    stamps = []

    def start_slowly(container):
        """Recent engines take StartedAt before the runtime's hooks, which can be slow."""
        stamps.append(datetime.now(UTC).isoformat())
        time.sleep(0.3)
        stamps.append(time.monotonic())
        start(container)

    monkeypatch.setattr(client, "start", start_slowly)
    monkeypatch.setattr(
        client, "inspect_container", lambda c: {"State": inspect(c)["State"] | {"StartedAt": stamps[0]}}
    )
    ended = slow.finish()
    assert stamps[1] < ended.started_s < ended.ended_s - 1


def test_the_last_of_a_flood_of_output_arrives(job):
    flood = job("seq 200000")
    flood.finish()
    assert flood.output["stdout"].split() == [str(n).encode() for n in range(1, 200_001)]


def test_mounts_and_options_reach_the_container(job, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/file").write_text("data\n")
    script = (
        f"cat file; touch file 2>&- || echo read-only; echo kept > {tmp_path}/trial/out; ulimit -s; "
        "df -m /dev/shm | awk 'NR==2 {print $2}'; cat /proc/1/comm; test -t 1 && stty size <&1"
    )
    options = {"shm_size": "96m", "ulimits": {"stack": 2**26}, "init": True, "tty": True, "network": "none"}
    shown = job(script, mounts=["data:/data:ro"], workdir="/data", **options)
    assert shown.finish().code == 0
    assert shown.output["stdout"].split() == b"data read-only 65536 96 docker-init 100 500".split()
    assert (tmp_path / "trial/out").read_text() == "kept\n"


def test_entrypoint_user_and_ipc(job):
    shown = job(["id -u; readlink /proc/self/ns/ipc"], entrypoint=["sh", "-c"], user="1234", ipc="host")
    shown.finish()
    assert shown.output["stdout"].decode().split() == ["1234", str(Path("/proc/self/ns/ipc").readlink())]


def test_a_job_that_ignores_sigterm_is_owned_streamed_and_stopped(job, docker_engine):
    stubborn = job("trap '' TERM; echo ready; sleep 600")
    runner = stubborn.start()
    assert stubborn.spoke.wait(30)
    [container] = docker_engine.client.containers(filters={"label": "benchfleet.trial_id=trial"})
    assert runner.owns(docker_engine.client.inspect_container(container)["State"]["Pid"])
    assert not runner.owns(docker_engine.process.pid)
    assert runner.wait(0) is None
    runner.stop()
    assert runner.wait(30).code == 137
    assert not runner.wait(0).killed_for_memory
    runner.close()
    runner.close()


def test_a_job_over_its_memory_is_killed_for_memory(job):
    assert job(["dd", "if=/dev/zero", "of=/dev/null", "bs=200M"], memory="32m").finish().killed_for_memory


def test_cpu_time_agrees_with_the_jobs_own_count(job):
    busy = job("i=0; while [ $i -lt 300000 ]; do i=$((i+1)); done; cat /proc/$$/stat; sleep 4")
    ended = busy.finish()
    own_s = sum(map(int, busy.output["stdout"].split()[13:15])) / 100
    assert ended.cpu_s == pytest.approx(own_s, abs=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_ids": ["GPU-none"]}, "NVIDIA Container Toolkit|nvidia-container-cli"),
        ({"ulimits": {"nofile": 2**40}}, "rlimit.*container.ulimits"),
        ({"mounts": ["absent:/data"]}, "absent; make the folder"),
        ({"mounts": ["/data"]}, "is not HOST:/CONTAINER"),
        ({"runtime": "absent"}, "remove container.runtime"),
        ({"entrypoint": ["absent"]}, "absent.*correct the command"),
        ({"shm_size": "lots"}, "lots"),
    ],
)
def test_a_refusal_gives_its_cause_and_fix(job, options, message):
    with pytest.raises(BenchfleetError, match=message):
        job("true", **options).start()


def test_a_retry_replaces_what_a_dead_task_left_of_its_own_trial(job, docker_engine):
    job("sleep 600").start()
    job("sleep 600", trial_id="trial-2").start()
    assert job("true").finish().code == 0
    assert remove_containers(docker_engine.client, "trial-2") == 1


def test_a_runner_that_never_started_can_be_closed(job, docker_engine):
    job("true").runner.close()
    assert docker_engine.client.containers(all=True, filters={"label": "benchfleet.trial_id=trial"}) == []


@pytest.mark.parametrize(
    ("vendor", "runtime", "variable", "options"),
    [
        (
            "nvidia",
            None,
            "NVIDIA",
            {"device_requests": [{"DeviceIDs": ["A", "B"], "Capabilities": [["gpu"]]}]},
        ),
        ("nvidia", "nvidia", "NVIDIA", {}),
        ("amd", None, "ROCR", {"devices": ["/dev/kfd", "/dev/dri"], "group_add": []}),
    ],
)
def test_only_the_chosen_gpus_are_asked_for(vendor, runtime, variable, options, tmp_path):
    launch = Launch("trial", ["true"], {}, tmp_path)
    assert gpu_options(Container(image="any", runtime=runtime), vendor, ["A", "B"], tmp_path) == options
    assert container_environment(launch, vendor, ["A", "B"])[f"{variable}_VISIBLE_DEVICES"] == "A,B"
    assert container_environment(launch, vendor, [])["NVIDIA_VISIBLE_DEVICES"] == "void"


@pytest.mark.parametrize(
    ("stamp_s", "step_s", "expected_s"),
    [(1019.5, 0, 19.5), (1019.5, 3, 20), (1019.5, -0.25, 20), (5000, 0, 20)],
)
def test_dockers_stamp_counts_only_if_the_wall_clock_held(stamp_s, step_s, expected_s):
    stamp = datetime.fromtimestamp(stamp_s, UTC).isoformat()
    assert on_monotonic_clock(stamp, Moment(10, 1000), Moment(20, 1000 + step_s)) == expected_s


def test_cpu_time_from_a_unified_cgroup_is_given_only_if_it_was_read_near_the_end(tmp_path):
    (cgroup := tmp_path / "sys/fs/cgroup/system.slice/docker-abc.scope").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/cgroup.controllers").touch()
    (cgroup / "cpu.stat").write_text("usage_usec 2500000\nuser_usec 2000000\n")
    counter, exited = CpuCounter(tmp_path, "abc"), threading.Event()
    exited.wait = lambda _: exited.set()
    counter.follow(exited)
    now_s = time.monotonic()
    assert counter.used_s(now_s - 1000, now_s) == 2.5
    assert counter.used_s(now_s - 1000, now_s + 100) is None
