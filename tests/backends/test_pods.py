"""What a pod asks for, and what its end means. The tests with a `site` are on a real Kubernetes."""

import json
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from benchfleet.backends.base import INTERRUPTIONS, HostUnavailable, Interrupted, StepLog
from benchfleet.backends.pool.allocations import Claim
from benchfleet.backends.pool.kubernetes_api import Api, ApiRefused
from benchfleet.ingest.pipeline import derive_again
from benchfleet.trial.spec import NodeRequest
from tests.backends.site import ON_CLUSTERS, PoolSite, Site
from tests.quality.verdicts import codes, validated
from tests.scheduler.project import wait_for
from tests.servers.images import BUSYBOX

pytestmark = ON_CLUSTERS
NO_TUNING = {"tuning": {}, "cooldown": {"fixed_s": 0}}
GPU, SLICED = "nvidia.com/gpu", {"nvidia.com/gpu.sharing-strategy": "time-slicing"}
CLAIM = Claim("host", "lane", "order", "campaign", "trial", 1, 0)
# Like the real binding, it finds no driver unless the loader finds the library by its name.
BINDING_THAT_LOADS_A_LIBRARY = """
import ctypes

def nvmlInit():
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        error = NVMLError()
        error.value = NVML_ERROR_LIBRARY_NOT_FOUND
        raise error
"""


@pytest.fixture
def site(tmp_path, control_home, kubernetes):
    site = PoolSite(tmp_path, control_home, kubernetes, kubernetes.entry)
    site.backend().allocations.give_back()
    yield site
    site.backend().allocations.give_back()


def pool(site, container=None, may_list_nodes=False, **keys):
    """The site's entry, with more keys. Those of `container` are added to the lists that it has."""
    entry = site.entry["kubernetes"] | keys
    ours = entry["container"]
    entry["container"] = ours | {k: ours[k] + v if k in ours else v for k, v in (container or {}).items()}
    if may_list_nodes:
        entry |= {"kubeconfig": str(site.cluster.folder / "kubeconfig"), "namespace": "bench"}
    return {"kubernetes": entry}


def the_pod(site):
    return json.loads(site.cluster.run("get", *site.cluster.held(), "-o", "json"))


def with_a_driver_in(site, folder, library_path):
    """Any library can stand for the driver's, since the binding only loads it."""
    (site.shared / "binding").mkdir()
    fake = (site.cluster.folder / "fakes/pynvml.py").read_text()
    (site.shared / "binding/pynvml.py").write_text(fake + BINDING_THAT_LOADS_A_LIBRARY)
    (site.shared / "driver").mkdir()
    library = next(site.cluster.prefix.glob("lib/python3*/lib-dynload/*.so"))
    (site.shared / "driver/libnvidia-ml.so.1").write_bytes(library.read_bytes())
    env = {"PYTHONPATH": str(site.shared / "binding"), "LD_LIBRARY_PATH": library_path}
    container = {
        "env": [{"name": name, "value": value} for name, value in env.items()],
        "volumeMounts": [{"name": "seen-0", "subPath": f"{site.shared.name}/driver", "mountPath": folder}],
    }
    return pool(site, container)


@pytest.mark.parametrize(
    ("folder", "library_path", "gpu_count"),
    [("/the driver", "/other:/the driver", 1), ("/usr/local/nvidia/lib64", "", 1), ("/nowhere", "", None)],
)
def test_the_sampler_finds_the_driver_or_the_count_of_gpus_is_unknown(site, folder, library_path, gpu_count):
    entry = with_a_driver_in(site, folder, library_path)
    measured = site.measure(site.trial('echo "[$LD_LIBRARY_PATH]"', entry, NO_TUNING, gpus=None))
    assert (measured.status, measured.gpu_count) == ("succeeded", gpu_count)
    assert ("gpu_unreadable" in codes(measured)) == (gpu_count is None)
    assert site.file(measured, "output.log").decode() == f"[{library_path}]\n"


def test_a_pod_can_be_guaranteed_and_annotated_and_its_job_gets_no_gpu_of_a_larger_job(site):
    limits, networks = {"cpu": "1", "memory": "1Gi"}, {"k8s.v1.cni.cncf.io/networks": "rdma"}
    entry = pool(site, {"resources": {"limits": limits}}, annotations=networks, gpus_per_node=0)
    driver = site.trial("true", entry, NO_TUNING, gpus=None)
    driver.spec.request = NodeRequest(gpus=1)
    measured = site.measure(driver)
    assert (measured.gpu_count, measured.cpu_count, measured.memory_bytes) == (0, 1, 2**30)
    pod = the_pod(site)
    assert pod["status"]["qosClass"] == "Guaranteed"
    assert networks.items() < pod["metadata"]["annotations"].items()


def test_a_job_that_is_killed_with_its_container_is_out_of_memory_and_is_not_run_again(site):
    """Under cgroup v1 the kernel picks one process, so the job points it at the container's first."""
    command = ["sh", "-c", "echo 1000 > /proc/1/oom_score_adj; head -c 999999999 /dev/zero | tail"]
    entry = pool(site, {"resources": {"limits": {"cpu": "1"}}})  # A Guaranteed pod's scores start low.
    driver = site.trial("", entry, NO_TUNING, command=command, container={"image": BUSYBOX, "memory": "400m"})
    with pytest.raises(Interrupted) as caught:
        pytest.fail(site.measure(driver).status_reason)
    recorded = driver.record_no_measurement(caught.value)
    assert (recorded.status, codes(recorded) & {"host_unavailable", *INTERRUPTIONS}) == (
        "out_of_memory",
        set(),
    )
    assert not site.take(driver, "restore").problems
    assert not site.cluster.held()


def test_a_pull_that_fails_is_waited_out(site):
    image, heard = f"localhost/late:{site.shared.name}", []
    entry = pool(site, node_selector={"kubernetes.io/hostname": "n1"})
    driver = site.trial("", entry, NO_TUNING, command=["true"], container={"image": image})
    driver.start("provision")
    assert driver.wait("provision", StepLog(heard.append), lambda: "ImagePull" in "".join(heard)) is None
    node = Path("/proc", (site.cluster.folder / "n1.pid").read_text().strip(), "root")
    ctr = [f"{site.cluster.env['PKG']}/usr/bin/ctr", f"--address={node}/run/containerd/containerd.sock"]
    subprocess.run([*ctr, "--namespace=k8s.io", "images", "tag", BUSYBOX, image], check=True)
    site.cluster.run("annotate", *site.cluster.held(), "look=again")  # That spares the kubelet's back-off.
    assert site.measure(driver).status == "succeeded"


def test_a_job_whose_image_does_not_exist_fails_alone(site):
    entry = pool(site, {"imagePullPolicy": "Never"})
    driver = site.trial("true", entry, NO_TUNING, container={"image": "localhost/typo:1"})
    with pytest.raises(HostUnavailable, match="localhost/typo:1") as caught:
        site.take(driver, "provision")
    recorded = driver.record_no_measurement(caught.value)
    assert (recorded.status, codes(recorded)) == ("failed", set())


def test_a_pod_keeps_off_shared_gpus_and_is_suspect_where_it_has_no_others(site, request):
    [(label, strategy)] = SLICED.items()
    site.cluster.run("label", "node", "n1", f"{label}={strategy}")
    request.addfinalizer(lambda: site.cluster.run("label", "node", "n1", f"{label}-"))
    only_n1 = {"node_selector": {"kubernetes.io/hostname": "n1"}}
    (blind := site.trial("true", pool(site, **only_n1), NO_TUNING, gpus=1)).start("provision")
    listed = blind.backend.allocations.listed
    wait_for(lambda: any("keeps off nodes that share" in it.reason for it in listed()), "the reason")
    blind.cancel("Enough.")

    shared = site.measure(site.trial("true", pool(site, may_list_nodes=True, **only_n1), NO_TUNING, gpus=1))
    assert "gpu_shared" in codes(shared) & codes(derive_again(shared, site.store))
    assert validated(shared).verdict != "trusted"
    whole = site.measure(site.trial("true", pool(site, may_list_nodes=True), NO_TUNING, gpus=1))
    assert (whole.nodes, "gpu_shared" in codes(whole)) == ("n2", False)
    resources = the_pod(site)["spec"]["containers"][0]["resources"]
    assert (resources["requests"].keys(), resources["limits"].keys()) == ({"cpu", "memory", GPU}, {GPU})


def test_a_share_that_the_namespace_refuses_says_what_to_set(site, request):
    limits = [{"type": "Container", "default": {"cpu": "600m"}}]
    small = {
        "apiVersion": "v1",
        "kind": "LimitRange",
        "metadata": {"name": "small"},
        "spec": {"limits": limits},
    }
    site.cluster.run("create", "-f-", given=small)
    request.addfinalizer(lambda: site.cluster.run("delete", "limitrange", "small"))
    with pytest.raises(HostUnavailable, match=r"cpu limit.*Set `resources` in the pool's `container`"):
        site.trial("true", suite=NO_TUNING).start("provision")


def node(cpu, memory, gpus, labels=None):
    allocatable = {"cpu": cpu, "memory": memory, GPU: str(gpus)}
    return {
        "metadata": {"name": "n", "labels": labels or {}},
        "spec": {},
        "status": {"allocatable": allocatable},
    }


LARGE, SMALL = node("101", "1002Gi", 8), node("3920m", "13Gi", 1)


class Paper:
    """A cluster of any nodes, which only keeps the pods that it is sent. With `nodes` None, it lists none."""

    def __init__(self, folder, monkeypatch):
        self.nodes, self.pods = None, []
        server = {"name": "c", "cluster": {"server": "https://127.0.0.1:1"}}
        context = {"name": "c", "context": {"cluster": "c"}}
        config = {"current-context": "c", "clusters": [server], "contexts": [context]}
        (folder / "config").write_text(json.dumps(config))
        self._keys = {"kubeconfig": str(folder / "config"), "image": "train"}
        self._site = Site(folder, folder / "home", "pool", {}, folder, folder, folder)
        monkeypatch.setattr(Api, "request", self._request)

    def _request(self, method, path, body=None, **_):
        if method == "POST":
            self.pods.append(body | {"status": {}})
            body["metadata"]["creationTimestamp"] = datetime.now(UTC).isoformat()
        elif path.endswith("nodes") and self.nodes is None:
            raise ApiRefused("nodes is forbidden", 403)
        return {"items": self.nodes if path.endswith("nodes") else self.pods}

    def submit(self, gpus=1, size=1, job=None, **keys):
        """Returns the first pod."""
        driver = self._site.trial("true", {"kubernetes": self._keys | keys}, **job or {})
        self.scheduler = driver.backend.scheduler
        self.scheduler.submit(
            self.scheduler.order(NodeRequest(nodes=size, gpus=gpus), driver.spec), CLAIM, None
        )
        return self.pods[0]

    def allocation(self, state=None, name="job", started_s_ago=0, **status):
        """Returns the allocation once its pod has this status, and its container this state."""
        started = datetime.now(UTC) - timedelta(seconds=started_s_ago)
        containers = [{"name": name, "state": state or {"running": {}}}]
        self.pods[0]["status"] = {"startTime": started.isoformat(), "containerStatuses": containers} | status
        return self.scheduler.allocations()[0]


@pytest.fixture
def paper(tmp_path, monkeypatch):
    return Paper(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("nodes", "gpus", "cpu", "memory"),
    [
        ([LARGE], 1, "10000m", "102400Mi"),
        ([LARGE, SMALL], 8, "80000m", "819200Mi"),
        ([LARGE, SMALL], 1, "2336m", "9011Mi"),
        ([LARGE, node("101", "1002Gi", 80, SLICED)], 1, "10000m", "102400Mi"),
        ([LARGE], 0, "1000m", "2048Mi"),
        ([], 2, "2000m", "4096Mi"),
        (None, 2, "2000m", "4096Mi"),
    ],
)
def test_a_pod_requests_its_gpus_share_of_what_daemon_sets_leave(paper, nodes, gpus, cpu, memory):
    paper.nodes = nodes
    resources = paper.submit(gpus)["spec"]["containers"][0]["resources"]
    assert resources == {
        "requests": {"cpu": cpu, "memory": memory},
        "limits": {GPU: str(gpus)} if gpus else {},
    }


@pytest.mark.parametrize(
    ("keys", "requests"),
    [
        ({"container": {"resources": {"requests": {"cpu": 3}}}}, {"cpu": 3, "memory": "102400Mi"}),
        ({"container": {"resources": {"limits": {"memory": "1Gi"}}}}, {"cpu": "10000m"}),
        ({"pod": {"resources": {"limits": {"cpu": 2, "memory": "1Gi"}}}}, {}),
    ],
)
def test_what_the_pool_states_replaces_the_share(paper, keys, requests):
    paper.nodes = [LARGE]
    assert paper.submit(**keys)["spec"]["containers"][0]["resources"]["requests"] == requests


def test_a_jobs_memory_limit_and_read_only_mount_hold_whatever_the_pool_says(paper):
    job = {"container": {"image": "train", "memory": "1k", "mounts": ["/a:/a:ro,z"]}}
    pod = paper.submit(job=job, container={"resources": {"limits": {"memory": "1Gi"}}})
    [container] = pod["spec"]["containers"]
    assert [container["resources"][kind]["memory"] for kind in ("requests", "limits")] == ["1024"] * 2
    assert container["volumeMounts"][-1]["readOnly"]


@pytest.mark.parametrize(
    ("image", "policy"), [("a:nightly", "Always"), (f"a@sha256:{64 * '0'}", "IfNotPresent")]
)
def test_a_node_never_runs_its_old_copy_of_a_tag(paper, image, policy):
    assert paper.submit(image=image)["spec"]["containers"][0]["imagePullPolicy"] == policy


def test_kueue_is_asked_for_all_the_pods_of_an_allocation_at_once(paper):
    paper.submit(size=2, labels={"kueue.x-k8s.io/queue-name": "bench"})
    groups = {pod["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"] for pod in paper.pods}
    notes = [pod["metadata"]["annotations"] for pod in paper.pods]
    assert len(groups) == 1
    assert [it["kueue.x-k8s.io/pod-group-total-count"] for it in notes] == ["2", "2"]
    assert [it["kueue.x-k8s.io/retriable-in-group"] for it in notes] == ["false", "false"]


@pytest.mark.parametrize(
    ("labels", "keys", "is_shared"),
    [
        ({"nvidia.com/gpu.sharing-strategy": "none"}, {}, False),
        ({"nvidia.com/gpu.sharing-strategy": "mps"}, {}, True),
        ({"nvidia.com/gpu.product": "Tesla-T4-SHARED"}, {}, True),
        ({"cloud.google.com/gke-gpu-sharing-strategy": "time-sharing"}, {}, True),
        (SLICED, {"gpus": 0}, False),
        (None, {"node_selector": SLICED}, True),
        (None, {"gpu_resource": "nvidia.com/gpu.shared"}, True),
    ],
)
def test_each_sign_of_a_shared_gpu_is_known(paper, labels, keys, is_shared):
    paper.nodes = labels and [node("8", "32Gi", 4, labels)]
    assert "nodeAffinity" not in paper.submit(**keys)["spec"]["affinity"]
    findings = paper.scheduler.findings(paper.allocation(), datetime.now(UTC))
    assert [finding.code for finding in findings] == ["gpu_shared"] * is_shared


@pytest.mark.parametrize(
    ("reason", "message", "keys", "state", "cause"),
    [
        ("ErrImagePull", "429 Too Many Requests", {}, "waiting", None),
        ("ImagePullBackOff", 'Back-off pulling image "train"', {"started_s_ago": 900}, "waiting", None),
        ("ImagePullBackOff", 'Back-off pulling image "train"', {"started_s_ago": 3600}, "ended", None),
        ("ErrImagePull", "docker.io/library/train:1: not found", {}, "ended", "failed"),
        ("ErrImagePull", "pull access denied", {"name": "benchfleet"}, "ended", None),
        ("CreateContainerConfigError", 'secret "token" not found', {}, "ended", None),
        ("CreateContainerConfigError", "failed to sync secret cache: timed out", {}, "waiting", None),
    ],
)
def test_a_container_is_waited_for_while_it_may_yet_start(paper, reason, message, keys, state, cause):
    paper.submit(job={"container": {"image": "train"}})
    allocation = paper.allocation({"waiting": {"reason": reason, "message": message}}, **keys)
    assert (allocation.state, allocation.cause, message in allocation.reason) == (state, cause, True)


@pytest.mark.parametrize(
    ("detail", "cause"),
    [
        ("Container job was using 90Gi, request is 9Gi, has larger consumption of memory. ", "out_of_memory"),
        ("", "evicted"),
    ],
)
def test_an_eviction_for_memory_is_the_jobs_failure_if_it_used_more_than_its_share(paper, detail, cause):
    paper.submit()
    message = f"The node was low on resource: memory. {detail}"
    assert paper.allocation(phase="Failed", reason="Evicted", message=message).cause == cause


def test_a_jobs_failure_keeps_its_code_through_the_triggerer():
    from benchfleet.airflow.triggers import error_of

    assert error_of({"code": "out_of_memory", "unavailable": "It was killed."}).code == "out_of_memory"
