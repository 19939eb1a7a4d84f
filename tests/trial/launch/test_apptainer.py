"""Whole trials in a real Apptainer."""

import hashlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from benchfleet.errors import BadInput
from benchfleet.suite.job import Container
from benchfleet.trial import steps
from benchfleet.trial.launch.apptainer import in_apptainer
from benchfleet.trial.launch.base import Launch
from benchfleet.trial.launch.process import trial_processes
from tests.fakes.gpus import gpu_uuid
from tests.servers.apptainer import busybox_image, path_with_apptainer
from tests.servers.needs import need_root, need_user_namespaces

AWKWARD = "$(echo run) `echo run` $HOME 'a\" \\n,b=c"
NOBODY = 65534


@pytest.fixture(scope="module")
def image(server_folder):
    (folder := server_folder()).chmod(0o755)
    return busybox_image(folder)


@pytest.fixture
def host(machine):
    """Docker is out of its reach."""
    machine.env |= {"PATH": path_with_apptainer(), "HOME": str(machine.folder)}
    return machine


def run(host, script, image, container=None, **job):
    container = {"engine": "apptainer", "image": str(image)} | (container or {})
    trial = host.trial(
        script, entry={"docker_url": f"unix://{host.folder}/absent"}, container=container, **job
    )
    node = host.worker()
    try:
        return steps.measure(node, trial)
    finally:
        assert node.put_back() == []


def test_singularity_is_apptainers_other_name(host, image):
    (tools := host.folder / "tools").mkdir()
    for program in Path(shutil.which("apptainer", path=host.env["PATH"])).parent.iterdir():
        if program.name != "apptainer":
            (tools / program.name).symlink_to(program)
    host.env["PATH"] = f"{tools}{os.pathsep}/usr/bin{os.pathsep}/bin"
    measured = run(host, 'say "throughput=$RATE"', image, {"engine": "singularity"}, env={"RATE": "42"})
    assert (measured.status_reason, measured.throughput) == (None, 42)
    # Singularity itself, unlike this link to Apptainer, reads only variables that have its own name.
    container = Container(engine="apptainer", image="any.sif")
    launch = in_apptainer(Launch("trial", ["true"], {"A": "1"}, tools), container, host.env, tools, None)
    assert (launch.command[0], launch.env["SINGULARITYENV_A"]) == (str(tools / "singularity"), "1")


def test_a_job_gets_its_gpu_mounts_and_variables_and_nothing_else(host, image):
    host.add_gpu()
    host.add_gpu()
    (data := host.folder / 'da,"ta').mkdir()
    (data / "count").write_text("42")
    host.env |= {"API_TOKEN": "hunter2-hunter2", "OF_THE_HOST": "1"}
    script = """
        printf '%s\\n' "$TEXT" "$1" "$PWD" "$CUDA_VISIBLE_DEVICES" "$API_TOKEN" "$OF_THE_HOST" > "$HOME/seen"
        touch /data/new || test -e /usr/bin/env || say "throughput=$(cat /data/count)"
        echo "token: $API_TOKEN"
    """
    keys = {"env": {"TEXT": AWKWARD}, "secrets": ["API_TOKEN"], "arguments": [AWKWARD], "keep": ["seen"]}
    measured = run(host, script, image, {"mounts": [f"{data.name}:/data:ro"]}, gpus=[1], **keys)

    assert (measured.status_reason, measured.throughput, measured.gpu_uuids) == (None, 42, gpu_uuid(1))
    assert measured.image_digest == f"sha256:{hashlib.sha256(image.read_bytes()).hexdigest()}"
    assert "background_ended" not in [finding.code for finding in measured.findings]
    files = host.files(measured)
    seen = [AWKWARD, AWKWARD, str(host.folder), gpu_uuid(1), "***", ""]
    assert (files / "files/seen").read_text().replace("hunter2-hunter2", "***").splitlines() == seen
    assert "token: ***" in (files / "output.log").read_text()


def test_a_jobs_terminal_has_a_size(host, image):
    measured = run(host, 'stty size <&1; echo "$LINES $COLUMNS"', image)
    assert (host.files(measured) / "output.log").read_text().split() == ["100", "500"] * 2


def test_an_image_can_be_a_resource_and_the_job_start_inside_it(host, image):
    resources = {"sif": {"url": image.as_uri(), "sha256": hashlib.sha256(image.read_bytes()).hexdigest()}}
    container = {"workdir": "/etc", "entrypoint": ["env", "CODE=7"]}
    command = ["sh", "-c", "test -e passwd && exit $CODE"]
    measured = run(host, "", "{sif}", container, suite={"resources": resources}, command=command)
    assert (measured.status, measured.exit_code) == ("failed", 7)
    assert measured.image_digest == f"sha256:{resources['sif']['sha256']}"


def test_a_job_that_hangs_is_ended_with_all_that_it_started(host, image):
    measured = run(host, "trap '' TERM; setsid sleep 600 & sleep 600", image, timeout_s=2)
    assert measured.status == "timed_out"
    assert list(trial_processes(measured.trial_id, None)) == []


def test_a_user_who_is_not_root_can_run_it(image, server_folder):
    (folder := server_folder()).chmod(0o777)
    path, prefix = path_with_apptainer(), []
    if os.geteuid() == 0:  # Another user may be kept out of the checkout, so Apptainer is mounted elsewhere.
        need_root()
        (place := folder / "apptainer").mkdir()
        installed = Path(shutil.which("apptainer", path=path)).parents[1]
        mount = shlex.join(["mount", "--bind", str(installed), str(place)])
        as_nobody = f"setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups"
        need_user_namespaces(*as_nobody.split())
        # The shell stays, since the mount would go with the last process of its namespace.
        prefix = ["unshare", "--mount", "sh", "-ec", f'{mount}; {as_nobody} apptainer "$@"; exit']
        path = f"{place}/bin:{path}"
    job = Launch("trial", ["sh", "-c", 'echo "$(id -u) $TEXT"'], {"TEXT": AWKWARD}, folder)
    # On many machines only root may open /dev/fuse, and then the image has to be unpacked.
    env = {"PATH": path, "HOME": str(folder), "APPTAINER_UNSQUASH": "1"}
    launch = in_apptainer(job, Container(image=str(image), engine="apptainer"), env, folder, None)
    printed = subprocess.check_output([*prefix, *launch.command], env=launch.env, cwd=folder, text=True)
    assert printed == f"{os.geteuid() or NOBODY} {AWKWARD}\n"


@pytest.mark.parametrize(("vendor", "flags"), [("nvidia", {"--nv"}), ("amd", {"--rocm"}), (None, set())])
def test_the_command_line_names_the_gpus_driver_and_no_secret(tmp_path, vendor, flags):
    job = Launch("trial", ["true"], {"TOKEN": "hunter2"}, tmp_path)
    container = Container(image="a.sif", engine="apptainer")
    launch = in_apptainer(job, container, {"PATH": path_with_apptainer()}, tmp_path, vendor)
    assert {"--nv", "--rocm"} & set(launch.command) == flags
    assert "hunter2" not in " ".join(launch.command)


def test_what_is_missing_is_named(host, image):
    def reason(*arguments):
        measured = run(host, "true", *arguments)
        assert measured.status == "failed"
        return measured.status_reason

    assert f"{host.folder}/absent.sif is not a file" in reason("absent.sif")
    assert f"{host.folder}/absent doesn't exist" in reason(image, {"mounts": ["absent:/data"]})
    assert "only docker:// images are pulled" in reason("library://ubuntu")
    host.env["PATH"] = str(host.folder)
    assert "this host has no `apptainer`" in reason(image)


def test_what_needs_docker_is_refused_before_anything_runs(machine):
    container = {"engine": "apptainer", "image": "{built}"}
    with pytest.raises(ValueError, match="only Docker takes shm_size, network"):
        Container(**container, shm_size="1g", network="none", init=False)
    with pytest.raises(BadInput, match=r"resources\.built: only Docker builds"):
        machine.trial("true", suite={"resources": {"built": {"build": "."}}}, container=container)
