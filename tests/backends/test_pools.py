"""What a real Slurm and a real Kubernetes do to a trial, and what is recorded of it."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from benchfleet.backends.base import HostUnavailable, Interrupted, StepLog
from benchfleet.backends.driver import TrialDriver
from benchfleet.backends.pool.allocations import reasons_for_waiting
from benchfleet.errors import BadInput, TrialNotRun
from benchfleet.ingest.pipeline import derive_again
from benchfleet.trial.spec import NodeRequest
from tests.backends.site import GATED, ON_CLUSTERS, SCHEDULERS, PoolSite, processes_of
from tests.quality.verdicts import codes, validated
from tests.scheduler.project import wait_for
from tests.servers.images import BUSYBOX

pytestmark = ON_CLUSTERS
NO_TUNING = {"tuning": {}, "cooldown": {"fixed_s": 0}}


def only(scheduler):
    return pytest.mark.parametrize("site", [scheduler], indirect=True)


@pytest.fixture(params=SCHEDULERS)
def site(request, tmp_path, control_home):
    cluster = request.getfixturevalue(request.param)
    site = PoolSite(tmp_path, control_home, cluster, cluster.entry)
    site.scheduler, site.afterwards = request.param, ExitStack()
    site.backend().allocations.give_back()
    wait_for(lambda: not cluster.held(), "earlier allocations to end", 60)
    with site.afterwards:
        yield site
        site.backend().allocations.give_back()
    wait_for(lambda: not cluster.held(), "the allocations to end", 60)


def with_keys(site, **keys):
    return {site.scheduler: site.entry[site.scheduler] | keys}


def waiting_of(site, driver):
    return reasons_for_waiting(site.settings.home, driver.spec.campaign_id)


def node_of(site):
    [allocation] = [it for it in site.backend().allocations.listed() if it.state == "running"]
    return allocation.machines[0].node


def test_trials_share_one_allocation_even_if_it_is_asked_for_twice_at_once(site):
    first = site.trial("true", suite=NO_TUNING)
    twins = [TrialDriver(first.open_backend, first.store, first.spec) for _ in range(2)]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda twin: twin.start("provision"), twins))
    [held] = site.cluster.held()
    # The fake card names its user by a number that a pod, like a real one, has no process for.
    user = "$$" if site.scheduler == "slurm" else "hidden"
    # A job that was killed may have left the file, as root's.
    script = "card=${FAKE_GPU_USER%HOSTNAME}$(hostname); rm -f $card; "
    script += f"echo {user} > $card; sleep 3; rm $card"
    measured = [site.measure(first), site.measure(site.trial("true", suite=NO_TUNING))]
    assert site.cluster.held() == [held]
    assert [trial.status for trial in measured] == ["succeeded"] * 2
    assert measured[0].nodes == measured[1].nodes == measured[0].hostname == node_of(site)

    on_a_gpu = site.measure(site.trial(script, gpus=1, suite=NO_TUNING))  # That needs another.
    assert held not in wait_for(lambda: len(now := site.cluster.held()) == 1 and now, "the first to end")
    assert codes(validated(on_a_gpu)) <= {"sensor_gap"}  # A busy test machine can cause that one.
    assert on_a_gpu.gpu_power_mean_w == pytest.approx(200, rel=0.1)
    dropped = next(action for action in on_a_gpu.preparation if action.action == "drop_caches")
    assert not dropped.done


def test_a_request_that_waits_says_why_and_ends_at_its_timeout_or_when_cancelled(site):
    site.afterwards.callback(site.cluster.occupy("n1", "n2"))
    heard = []
    with pytest.raises(HostUnavailable, match="queue_timeout_s") as caught:
        site.take(site.trial("true", {"queue_timeout_s": 5}, gpus=1), "provision", log=StepLog(heard.append))
    why = {"slurm": "Resources", "kubernetes": "Insufficient nvidia.com/gpu"}[site.scheduler]
    assert (why in "".join(heard), why in str(caught.value), caught.value.code) == (
        True,
        True,
        "host_unavailable",
    )

    (cancelled := site.trial("true", gpus=1)).start("provision")
    wait_for(
        lambda: (
            cancelled.backend.allocations.listed() and any(why in it for it in waiting_of(site, cancelled))
        ),
        "why",
    )
    cancelled.cancel("Enough.")
    with pytest.raises(TrialNotRun, match="Enough"):
        cancelled.wait("provision", StepLog())
    assert not site.take(cancelled, "restore").problems
    assert not site.cluster.held()


@pytest.mark.parametrize(
    ("site", "keys", "reason"),
    [
        ("slurm", {"partition": "typo"}, "invalid partition specified: typo"),
        ("slurm", {"partition": "brief", "options": ["--time=60"]}, r"\(Partition\w+\), and can never start"),
        ("kubernetes", {"namespace": "typo"}, 'in the namespace "typo"'),
        ("kubernetes", {"image": "localhost/no name"}, "InvalidImageName"),
        ("kubernetes", {"init_image": BUSYBOX}, '"python3": executable file not found'),
        ("kubernetes", {"pod": {"tolerashuns": []}}, 'unknown field "spec.tolerashuns"'),
    ],
    indirect=["site"],
)
def test_a_request_that_cannot_be_granted_fails_with_the_schedulers_reason(site, keys, reason):
    with pytest.raises(HostUnavailable, match=reason) as caught:
        site.take(site.trial("true", with_keys(site, **keys)), "provision")
    assert caught.value.code == "host_unavailable"


@only("slurm")
def test_a_node_without_python_says_so(site):
    with pytest.raises(HostUnavailable, match="has no python2000") as caught:
        site.take(site.trial("true", {"python": "python2000"}), "provision")
    assert caught.value.code == "host_unavailable"


@only("slurm")
def test_a_trial_that_shared_its_node_is_flagged_and_sees_only_its_own_gpus(site):
    entry = with_keys(site, exclusive=False, options=["--nodelist=n2", "--mem=100"])
    alone = site.measure(site.trial('echo "[$CUDA_VISIBLE_DEVICES]"', entry, NO_TUNING))
    assert (codes(alone), site.file(alone, "output.log")) == (set(), b"[]\n")
    site.start_job(driver := site.trial(GATED, entry, NO_TUNING))
    site.afterwards.callback(site.cluster.occupy("n2", whole=False))
    site.open_gate()
    shared = driver.measurement(site.take(driver, "measure"))
    assert codes(shared) == codes(derive_again(shared, site.store)) == {"node_shared"}


@only("slurm")
def test_a_partition_that_overrides_exclusive_is_found_out(site):
    site.start_job(driver := site.trial(GATED, with_keys(site, partition="forced"), NO_TUNING))
    site.afterwards.callback(site.cluster.occupy(node_of(site), partition="forced", whole=False))
    site.open_gate()
    [finding] = driver.measurement(site.take(driver, "measure")).findings
    assert (finding.code, "OverSubscribe=FORCE" in finding.remedy) == ("node_shared", True)


@only("slurm")
def test_an_allocation_is_renewed_before_its_time_limit(site):
    entry = with_keys(site, options=["--time=10"])
    site.measure(site.trial("true", entry, NO_TUNING))
    [first] = site.cluster.held()
    site.measure(site.trial("true", entry, NO_TUNING, timeout_s=60))
    assert site.cluster.held() == [first]
    site.measure(
        site.trial("true", entry, NO_TUNING, timeout_s=479.9)
    )  # With its preparation, nearly all ten.
    wait_for(lambda: site.cluster.held() not in ([], [first]) and first not in site.cluster.held(), "another")


def test_an_allocation_with_nothing_to_do_ends_itself(site):
    site.start_job(driver := site.trial(GATED, {"release_after_s": 20}, NO_TUNING))
    site.open_gate()
    assert driver.measurement(site.take(driver, "measure", "restore")).status == "succeeded"
    allocations = site.backend().allocations
    wait_for(lambda: all(it.state == "ended" for it in allocations.listed()), "its end", 90)


@pytest.mark.parametrize(
    ("site", "mishap", "code"),
    [
        ("slurm", "time", "time_limit"),
        ("kubernetes", "time", "time_limit"),
        ("kubernetes", "evict", "evicted"),
    ],
    indirect=["site"],
)
def test_what_a_scheduler_does_is_not_the_jobs_failure(site, mishap, code):
    """Pre-emption and the loss of a node are in test_clusters.py, with the run that follows."""
    site.start_job(driver := site.trial(GATED, suite=NO_TUNING))
    [held] = site.cluster.held()
    if mishap == "evict":
        site.cluster.evict(held)
    elif site.scheduler == "slurm":
        site.cluster.run("scontrol", "update", f"job={held}", "EndTime=now+1")
    else:
        site.cluster.run("patch", held, "-p", json.dumps({"spec": {"activeDeadlineSeconds": 1}}))
    with pytest.raises(Interrupted) as caught:
        driver.measurement(driver.wait("measure", StepLog()))
    recorded = driver.record_no_measurement(caught.value)
    assert (recorded.status, codes(recorded), recorded.duration_s) == ("cancelled", {code}, None)
    assert not site.take(driver, "restore").problems
    wait_for(lambda: not processes_of(driver.spec.id) and not site.cluster.held(), "the job's end", 60)


def test_each_node_lists_those_in_service_and_a_trial_gets_the_one_that_it_names(site):
    entry = {}
    if site.scheduler == "kubernetes":
        with pytest.raises(HostUnavailable, match='cannot list resource "nodes"'):
            site.backend().scheduler.nodes()
        entry = with_keys(site, kubeconfig=str(site.cluster.folder / "kubeconfig"), namespace="bench")
        narrowed = with_keys(
            site, **entry["kubernetes"] | {"node_selector": {"kubernetes.io/hostname": "n2"}}
        )
    else:
        narrowed = with_keys(site, options=["--exclude=n1"])
    assert site.backend(**entry).scheduler.nodes() == ["n1", "n2"]
    assert site.backend(**narrowed).scheduler.nodes() == ["n2"]
    driver = site.trial("true", suite=NO_TUNING)
    driver.spec.request = NodeRequest(gpus=0, node="n2")
    assert site.measure(driver).nodes == "n2"


@only("kubernetes")
def test_a_jobs_container_block_becomes_its_pod(site):
    container = {"image": BUSYBOX, "user": "1234", "workdir": "/data", "mounts": [f"{site.shared}:/data:ro"]}
    container |= {"entrypoint": ["sh", "-c"], "shm_size": "16m"}
    script = "id -u; pwd; touch x 2>&1; df -m /dev/shm | grep -c ' 16 '; which python3; env | grep -c ^_BENCH"
    measured = site.measure(site.trial("", None, NO_TUNING, container=container, command=[script + "; true"]))
    said = site.file(measured, "output.log").decode().splitlines()
    assert said == ["1234", "/data", "touch: x: Read-only file system", "1", "0"]
    assert (measured.image_digest[:7], measured.python_version) == ("sha256:", None)
    with pytest.raises(BadInput, match="already in"):
        site.trial("true", container={"image": BUSYBOX, "mounts": ["{suite_dir}:/work"]}).start("provision")
