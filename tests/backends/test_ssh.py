"""What only a remote host can get wrong. The host here has Python 3.9."""

import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from benchfleet.backends import bundle
from benchfleet.backends import bundle as folders
from benchfleet.backends.base import HostUnavailable, HostUnreachable, StepLog
from benchfleet.backends.remote import backend
from benchfleet.errors import BadInput
from benchfleet.suite.files import validate_block
from benchfleet.suite.fleet import Fleet
from tests.backends.site import GATED
from tests.quality.verdicts import codes, validated
from tests.scheduler.project import wait_for
from tests.servers.sshd import USER_ID


@pytest.fixture
def site(ssh_site):
    return ssh_site


def test_a_gpu_job_is_measured_on_python_3_9_with_nothing_installed(site):
    script = """
    echo $$ > $FAKE_GPU_USER; "$PYTHON" -c 'import pip' 2>&1 | tail -1; id -un; hostname
    echo '{"phase": "train", "epoch": 1}'; sleep 1.5; echo '{"samples": 30, "loss": 0.5}'; ls "$WORKLOADS"
    """
    env = {"PYTHON": "{python}", "WORKLOADS": "{workloads}"}
    measured = site.measure(site.trial(script, gpus=1, env=env, suite={"cooldown": {"fixed_s": 0}}))
    said = site.file(measured, "output.log").decode()
    assert "No module named 'pip'\nbench\nh1\n" in said
    assert "train.py" in said
    assert (measured.python_version[:4], measured.hostname, measured.samples) == ("3.9.", "h1", 30)
    assert measured.gpu_power_mean_w == pytest.approx(200, rel=0.05)
    assert [phase.phase for phase in measured.phases] == ["setup", "train"]
    assert codes(validated(measured)) <= {"sensor_gap"}  # A busy test machine can cause that one.


def test_every_module_of_the_host_side_runs_on_python_3_9(site):
    site.backend().diagnose()
    [folder] = site.host_home.glob(f"host-side/{bundle.version()}-3.9-*")
    script = f"""if True:
        import importlib, pathlib, sys
        sys.path.insert(1, {str(folder)!r})
        import docker
        from benchfleet.suite.job import ParserChoice, ParserName
        from benchfleet.trial.parsers.registry import make_parser
        for path in pathlib.Path(sys.path[1]).glob("benchfleet/trial/**/*.py"):
            # These need ROCm's library, or run only inside a job.
            if not path.stem.startswith(("amd", "sitecustomize")) and "inside" not in path.parts:
                importlib.import_module(".".join(path.relative_to(sys.path[1]).with_suffix("").parts))
        for name in ParserName.__args__:
            make_parser(ParserChoice(name=name, pattern="(?P<loss>.)" if name == "regex" else None))
        print("all imported")"""
    assert site.host.run("python3", "-c", script).endswith("all imported\n")
    assert not {"pandas", "sqlalchemy", "airflow", "numpy"} & {path.name for path in folder.iterdir()}


def test_the_host_side_is_copied_once(site, caplog):
    caplog.set_level("INFO")
    site.host.run("rm", "-r", str(site.host_home / "host-side"))
    for _ in range(2):
        site.backend().diagnose()
    assert sum("Copying the host side" in message for message in caplog.messages) == 1


def test_the_copy_follows_the_suites_folder_and_keeps_what_jobs_wrote(site, caplog):
    caplog.set_level("INFO")
    for name in (
        "old/a",
        "same",
        ".git/HEAD",
        ".ssh/id",
        "old/.env.local",
        "env/pyvenv.cfg",
        "becomes-a-folder",
    ):
        (site.suite_dir / name).parent.mkdir(exist_ok=True)
        (site.suite_dir / name).write_text("1")
    (site.suite_dir / "data").symlink_to("/usr")
    site.measure(site.trial("touch downloaded"))
    (site.suite_dir / "old/a").unlink()
    shutil.rmtree(site.suite_dir / "old")
    (site.suite_dir / "becomes-a-folder").unlink()
    (site.suite_dir / "becomes-a-folder").mkdir()
    measured = site.measure(site.trial("LC_ALL=C ls -1AF"))
    listed = site.file(measured, "output.log").decode().split()
    assert listed == ["becomes-a-folder/", "data@", "downloaded", "job.sh", "same"]
    assert [message.split()[1] for message in caplog.messages if "files of" in message] == ["6", "2"]


def test_a_folder_past_the_limit_is_refused(site):
    with (site.suite_dir / "weights.pt").open("wb") as file:
        file.truncate(folders.MAX_BYTES + 1)
    with pytest.raises(BadInput, match=r"limit of 200 MB .*weights.pt"):
        site.trial("true").start("provision")


def test_a_dropped_connection_loses_neither_the_job_nor_its_log(site):
    site.start_job(driver := site.trial(f"echo before; {GATED}"))
    heard = []

    def drop_at_the_first_line(text):
        heard.append(text)
        if len(heard) == 1:
            site.host.link.cut()
            site.open_gate()
            threading.Timer(3, setattr, (site.host.link, "is_up", True)).start()

    measured = driver.measurement(driver.wait("measure", StepLog(drop_at_the_first_line)))
    assert (measured.throughput, codes(measured), site.starts()) == (7, set(), 1)
    assert "".join(heard).split() == ["before", '{"throughput":', "7}"]


def test_a_host_that_reboots_during_the_job_is_repaired(site):
    site.start_job(driver := site.trial(GATED))
    site.host.reboot()
    measured = driver.measurement(driver.wait("measure", StepLog()))
    assert (measured.status, "host restarts" in measured.status_reason) == ("cancelled", True)
    assert wait_for(lambda: site.is_put_back(driver), "the host to be put back", 60)


def test_a_login_that_hangs_is_given_up(site, monkeypatch):
    monkeypatch.setattr(backend, "LONGEST_SILENCE_S", 1)
    with pytest.raises(HostUnreachable, match="can't be reached"):
        site.backend(python=str(hanging_program(site))).diagnose()


def hanging_program(site):
    (path := site.shared / "hang").write_text("#!/bin/sh\nexec cat > /dev/null\n")
    path.chmod(0o755)
    return path


def test_libraries_on_the_hosts_pythonpath_do_not_replace_the_host_sides(site):
    (ancient := site.host.folder / "fakes/pydantic.py").write_text("raise ImportError('version 1')")
    try:
        assert site.backend().diagnose()
    finally:
        ancient.unlink()


def test_an_unreachable_host_is_given_up_with_the_command_to_try(site):
    site.host.link.cut()
    with pytest.raises(HostUnreachable, match=r"h1 can't be reached: .*`ssh -F \S+ h1` works"):
        site.trial("true", entry={"down_after_s": 1}).start("provision")


def test_a_changed_or_unknown_host_key_is_refused_whatever_the_users_ssh_config_says(site):
    site.host.trust_key("id.pub")
    with pytest.raises(HostUnavailable, match=r"host key has changed.*ssh-keygen -R"):
        site.trial("true").start("provision")
    (site.host.folder / "known_hosts").write_text("")
    with pytest.raises(HostUnavailable, match=r"host key is not known. Log in once"):
        site.backend().diagnose()


@pytest.mark.parametrize(
    ("entry", "fix"),
    [
        (lambda _: {"python": "python2000"}, "has no python2000.*Install Python 3.9"),
        (lambda _: {"python": "/bin/false"}, "must be Python 3.9 or later"),
        (
            lambda host: {"ssh": {"target": "stranger@h1", "options": host.options}},
            "refused the login.*ssh-copy-id",
        ),
        (lambda _: {"ssh": {"connection": "absent"}}, "no Connection 'absent'"),
    ],
    ids=["no Python", "not a Python", "login", "Connection"],
)
def test_what_is_wrong_comes_with_its_fix(site, entry, fix):
    with pytest.raises(HostUnavailable, match=fix):
        site.backend(**entry(site.host)).diagnose()


def test_a_connection_that_the_user_keeps_open_is_used_where_no_new_login_would_do(site):
    """The key stands for a second factor: the user's first login has it, and no later one."""
    folder = site.host.folder
    config = (folder / "ssh_config").read_text().replace(f"{folder}/id", f"{folder}/absent")
    (folder / "two_factor").write_text(f"{config}ControlPath {folder}/master\n")
    ssh = {"target": "h1", "options": ["-F", str(folder / "two_factor")]}
    with pytest.raises(HostUnavailable, match=r"second factor.*ControlPath"):
        site.backend(ssh=ssh).diagnose()
    login = ["ssh", *ssh["options"], "-i", folder / "id", "-MN", "h1"]
    with subprocess.Popen(login, stdin=subprocess.DEVNULL) as master:
        try:
            wait_for((folder / "master").exists, "the user's login")
            assert site.backend(ssh=ssh).diagnose()
            assert master.poll() is None
        finally:
            master.terminate()


def test_a_connection_gives_the_address_and_the_keys(site, monkeypatch):
    folder = site.host.folder
    keys = {"private_key": (folder / "id").read_text(), "host_key": (folder / "host_key.pub").read_text()}
    connection = {"conn_type": "ssh", "host": "127.0.0.1", "port": site.host.link.port, "login": "bench"}
    monkeypatch.setenv("AIRFLOW_CONN_LAB", json.dumps(connection | {"extra": keys}))
    assert site.backend(ssh={"connection": "lab", "options": ["-F", "none"]}).diagnose()
    left = filter(Path.is_file, Path(f"/tmp/benchfleet-ssh-{os.getuid()}").iterdir())
    assert keys["private_key"] not in [path.read_text() for path in left]


@contextmanager
def small_disk(site, size):
    """Over the host's home, until the block ends."""
    [sshd, *_] = site.host.processes("sshd_config")
    inside = ["nsenter", "--mount", "--pid", "--target", str(sshd.pid)]
    subprocess.run([*inside, "mount", "-t", "tmpfs", f"-osize={size}", "none", site.host.home], check=True)
    try:
        yield
    finally:
        subprocess.run([*inside, "umount", "--lazy", site.host.home], check=True)


def test_a_disk_too_full_for_the_host_side_or_for_a_trial_is_named(site):
    fix = "No space left on device.*Free some space in .*/.benchfleet there"
    with small_disk(site, "1m"), pytest.raises(HostUnavailable, match=fix):
        site.trial("true").start("provision")
    with small_disk(site, "80m"):
        site.backend().diagnose()
        site.host.run("sh", "-c", "cat /dev/zero > filler")
        with pytest.raises(HostUnavailable, match=fix):
            site.trial("true").start("provision")
        site.host.run("rm", "filler")
        filled = site.measure(site.trial("cat /dev/zero > ~/filler"))
    assert (filled.status, "No space left" in filled.status_reason) == ("failed", True)


def test_machines_that_share_a_home_do_not_share_a_lock(site):
    site.backend().diagnose()
    claim = site.host_home / "node"
    site.host.run("ln", "-sfn", "another", str(claim))
    try:
        site.take(site.trial("true"), "provision")
        assert (site.host_home / "nodes/h1/host/lease.json").exists()
        assert not (site.host_home / "host/lease.json").exists()
        site.backend().restore(cancelling="")
    finally:
        claim.unlink()


def test_folders_of_someone_elses_store_are_left_on_the_host(site):
    site.take(theirs := site.trial("true"), "provision", "measure", "restore")
    ours = site.trial("true")
    ours.collect_earlier(site.take(ours, "provision"))
    assert theirs.stored() is None
    assert (site.host_home / "host/outbox" / theirs.spec.id / "measurement.json").exists()


def test_a_container_from_a_private_registry_runs_on_the_host(site, docker_engine, registry, monkeypatch):
    digest = registry.push("remote:latest")
    login = {"host": registry.address, "login": registry.username, "password": registry.password}
    monkeypatch.setenv("AIRFLOW_CONN_PRIVATE", json.dumps(login | {"conn_type": "docker"}))
    socket = Path(docker_engine.url.removeprefix("unix://"))
    socket.parent.chmod(0o711)
    os.chown(socket, USER_ID, -1)
    resources = {"image": {"image": f"{registry.address}/remote:latest", "registry_connection": "private"}}
    container = {"image": "{image}", "mounts": [".:/suite:ro"], "workdir": "/suite", "network": "none"}
    driver = site.trial(
        """echo '{"throughput": 42}'""",
        entry={"docker_url": docker_engine.url},
        suite={"resources": resources},
        container=container,
    )
    measured = site.measure(driver)
    assert (measured.status_reason, measured.throughput, measured.image_digest) == (None, 42, digest)


def test_doctor_asks_the_remote_machine(site):
    hosts = {"h1": site.entry, "typo": site.entry | {"python": "python2000"}, "celery": {}}
    (site.settings.include / "fleet.yaml").write_text(json.dumps({"hosts": hosts}))
    env = {"BENCHFLEET_INCLUDE": str(site.settings.include), "BENCHFLEET_HOME": str(site.settings.home)}

    def doctor(host):
        command = [sys.executable, "-m", "benchfleet", "doctor", "--host", host, "--format", "json"]
        return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)

    checks = {check["check"]: check for check in json.loads(doctor("h1").stdout)}
    assert (checks["connection"]["ok"], checks["GPU 0"]["detail"][:8]) == (True, "Test GPU")
    assert ((typo := doctor("typo")).returncode, "Install Python" in typo.stdout) == (1, True)
    assert [doctor(name).returncode for name in ("celery", "unknown")] == [2, 2]


@pytest.mark.parametrize(
    ("hosts", "error"),
    [
        ({"a": {"ssh": {"target": "-oProxyCommand=x"}}}, "hosts.a.ssh.target"),
        ({"a": {"ssh": {"options": ["-p", "22"]}}}, "either `target` or `connection`"),
        ({"a": {"python": "python3"}}, "`python` needs `ssh`"),
        ({"local": {"ssh": "lab"}}, "another name"),
    ],
)
def test_a_fleet_entry_that_cannot_work_is_refused(hosts, error):
    with pytest.raises(BadInput, match=error):
        validate_block({"hosts": hosts}, Fleet)
