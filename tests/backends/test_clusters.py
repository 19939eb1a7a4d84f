"""Campaigns from an embedded Airflow on a real Slurm and a real Kubernetes, each with two nodes."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from benchfleet.airflow import names
from benchfleet.airflow.client import CampaignRun, run_path
from benchfleet.airflow.embedded import EmbeddedAirflow
from benchfleet.settings import Settings
from tests.backends.site import ON_CLUSTERS, processes_of
from tests.scheduler.project import Project, rows, wait_for

pytestmark = ON_CLUSTERS
POOLS = ("kubernetes", "slurm")
TORCHRUN = (
    "-m torch.distributed.run --nnodes={node_count} --node-rank={node_rank} --master-addr={master_addr}"
)


class Site:
    """Airflow submits to Slurm directly, and to Kubernetes through a Connection."""

    def __init__(self, folder, home, slurm, kubernetes):
        self.project, self.clusters = Project(folder), {"slurm": slurm, "kubernetes": kubernetes}
        self.settings, self.shared = Settings(home, self.project.include), folder / "shared"
        (self.project.dags / "benchfleet_example.py").unlink()
        shutil.copy(Path(__file__).with_name("cluster_job.py"), self.project.include / "suites/train.py")
        lent = {
            self.shared,
            sys.prefix,
            Path(sys.prefix).resolve(),
            sys.base_prefix,
            "/lib",
            "/lib64",
            "/usr/lib",
        }
        pods = kubernetes.pool(*sorted(set(map(str, lent))), connection="cluster")
        extra = {"kube_config": Path(pods.pop("kubeconfig")).read_text()}
        entries = {
            "slurm": {"slurm": {"partition": "gpu"}, "python": sys.executable, "max_parallel": 2},
            "kubernetes": {"kubernetes": pods, "python": sys.executable},
            "typo": {"slurm": {"partition": "typo"}},
        }
        (self.project.include / "fleet.yaml").write_text(json.dumps({"hosts": entries}))
        self._suite("spanning", POOLS, [*TORCHRUN.split(), "--master-port={master_port}"], nodes=2)
        self._suite("parallel", ["slurm", "typo"], suite={"repetitions": 4, "min_usable_pct": 50})
        self._suite("mishaps", POOLS)
        self._suite("cancelled", POOLS)
        env = slurm.node_env | {
            "PATH": slurm.path,
            "AIRFLOW_CONN_CLUSTER": json.dumps({"conn_type": "kubernetes", "extra": extra}),
            "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
        }
        self.airflow = EmbeddedAirflow(folder / "airflow", self.settings, env=env)

    def _suite(self, name, hosts, launcher=(), suite=None, **keys):
        (self.shared / name).mkdir(parents=True)
        (self.shared / name / "diary").touch()
        job = {
            "name": "train",
            "command": ["{python}", *launcher, "train.py", str(self.shared / name)],
            "gpus": 1,
        }
        self.project.write_suite(name, job | keys, hosts=hosts, cooldown={"fixed_s": 0}, **suite or {})

    def trigger(self, suite):
        wait_for(lambda: self.airflow.api.get(f"dags/{names.campaign_dag_id(suite)}"), "the DAGs")
        return CampaignRun.trigger(self.airflow.api, suite, {})

    def started(self, suite):
        """Each start's trial and allocation."""
        return [line.split() for line in (self.shared / suite / "diary").read_text().splitlines()]

    def running(self, suite, count):
        return wait_for(lambda: len(found := self.started(suite)) >= count and found, f"{count} starts", 150)

    def is_deferred(self, pool, run_id, task_id=names.MEASURE):
        task = self.airflow.api.get(f"{run_path(names.trial_dag_id(pool), run_id)}/taskInstances/{task_id}")
        return task and task["state"] == "deferred"

    def triggers_logs(self, suite):
        return set(self.airflow.folder.glob(f"logs/*/run_id={suite}-*/task_id=measure/*.trigger.*"))

    def node_of(self, pool):
        cluster = self.clusters[pool]
        if pool == "slurm":
            return cluster.run("squeue", "-ho", "%N", "-j", *cluster.held()).strip()
        return cluster.run("get", *cluster.held(), "-o", "jsonpath={.spec.nodeName}")

    def open_gate(self, suite):
        (self.shared / suite / "go").touch()

    def at_the_end(self, run):
        wait_for(lambda: run.state() in names.ENDED, "the campaign's end", 900)
        return self.rows(run, "results")

    def rows(self, run, table):
        return rows(
            self.settings,
            f"SELECT * FROM {table} WHERE trial_id LIKE '{run.campaign().id}%' ORDER BY trial_id",
        )

    def held(self):
        return [name for cluster in self.clusters.values() for name in cluster.held()]


@pytest.fixture(scope="module")
def site(tmp_path_factory, control_home, slurm, kubernetes):
    made = Site(tmp_path_factory.mktemp("clusters"), control_home, slurm, kubernetes)
    try:
        made.airflow.start()
        yield made
    finally:
        made.airflow.stop()


def verdicts(site, run):
    """With the findings, so that a failure says why."""
    doubts = [
        (found["code"], found["evidence"])
        for found in site.rows(run, "findings")
        if found["verdict"] != "trusted"
    ]
    return [trial["verdict"] for trial in site.rows(run, "results")], doubts


def test_torchrun_spans_two_nodes_whose_energies_add_up(site):
    site.open_gate("spanning")
    trials = site.at_the_end(run := site.trigger("spanning"))
    assert (verdicts(site, run), run.state(), site.held()) == ((["trusted"] * 2, []), "success", [])
    for pool, trial in zip(POOLS, trials, strict=True):
        nodes = [node for node in site.rows(run, "trial_nodes") if node["trial_id"] == trial["trial_id"]]
        assert (trial["host"], sorted(trial["nodes"].split(",")), len(nodes)) == (pool, ["n1", "n2"], 2)
        assert (trial["samples"], trial["gpu_count"], trial["node_count"]) == (200, 2, 2)
        assert trial["gpu_energy_j"] == pytest.approx(sum(node["gpu_energy_j"] for node in nodes))
        assert trial["gpu_power_mean_w"] == pytest.approx(400, rel=0.05)


def test_two_trials_run_at_once_on_nodes_that_share_a_home_and_each_lane_queues_once(site):
    run = site.trigger("parallel")
    site.running("parallel", 2)  # Neither can end before the gate opens.
    site.open_gate("parallel")
    trials = site.at_the_end(run)
    measured, refused = trials[:4], trials[4:]
    assert [(trial["host"], trial["verdict"]) for trial in measured] == [("slurm", "trusted")] * 4
    assert sorted(trial["nodes"] for trial in measured) == ["n1", "n1", "n2", "n2"]
    assert len({allocation for _, allocation in site.started("parallel")}) == 2
    assert ["invalid partition specified: typo" in trial["status_reason"] for trial in refused] == [True] * 4
    assert site.held() == []


def test_a_trial_outlives_the_triggerer_and_is_run_again_after_preemption_and_a_dead_node(site):
    run = site.trigger("mishaps")
    trial_ids = dict(zip(POOLS, sorted(trial for trial, _ in site.running("mishaps", 2)), strict=True))
    wait_for(lambda: all(site.is_deferred(*each) for each in trial_ids.items()), "the tasks to defer")
    allocations = site.held()
    earlier = site.triggers_logs("mishaps")
    restart_triggerer(site.airflow)
    assert site.held() == allocations
    # Kubernetes forgets a pod, and why it ended, within seconds.
    wait_for(
        lambda: sum("phase" in log.read_text() for log in site.triggers_logs("mishaps") - earlier) == 2,
        "the new triggerer to follow both jobs",
    )

    frees = [cluster.occupy("n1", "n2", urgently=True) for cluster in site.clusters.values()]
    for pool, why in zip(
        POOLS, ("Insufficient nvidia.com/gpu", "Waiting in the queue of slurm"), strict=True
    ):
        rerun = f"{trial_ids[pool]}.rerun-1"
        wait_for(lambda: site.is_deferred(pool, rerun, names.PROVISION), "the queue to hold no slot")  # noqa: B023
        logs = (site.airflow.folder / "logs").glob(f"*/*{rerun}/**/*.log")
        assert any(why in log.read_text() for log in logs)
    assert len(site.started("mishaps")) == 2
    for free in frees:
        free()

    site.running("mishaps", 4)
    dead = {pool: site.node_of(pool) for pool in POOLS}
    revivals = [site.clusters[pool].kill_node(node) for pool, node in dead.items()]
    try:
        site.running("mishaps", 6)
        site.open_gate("mishaps")
        trials = site.at_the_end(run)
    finally:
        for revive in revivals:
            revive()
    assert (verdicts(site, run), run.state(), site.held()) == ((["trusted"] * 2, []), "success", [])
    assert [trial["nodes"] != dead[trial["host"]] for trial in trials] == [True, True]
    for pool, trial_id in trial_ids.items():
        runs = (
            CampaignRun(site.airflow.api, names.trial_dag_id(pool), trial_id + it) for it in ("", ".rerun-1")
        )
        summaries = [each.xcom(names.RESTORE, names.MEASUREMENT_KEY)["summary"] for each in runs]
        assert [summary["findings"][-1]["code"] for summary in summaries] == ["preempted", "node_failed"]
    assert [found["code"] for found in site.rows(run, "findings")] == ["run_again"] * 2


def test_cancelling_a_campaign_ends_its_jobs_and_frees_their_nodes(site):
    run = site.trigger("cancelled")
    trial_ids = [trial for trial, _ in site.running("cancelled", 2)]
    run.cancel()
    wait_for(lambda: not any(map(processes_of, trial_ids)), "the jobs' end")
    trials = wait_for(lambda: site.rows(run, "results"), "their rows")
    assert [(t["status"], t["status_reason"]) for t in trials] == [
        ("cancelled", "The campaign was cancelled.")
    ] * 2
    assert site.held() == []


def restart_triggerer(airflow):
    services = airflow.services
    triggerer = services._started["triggerer"]
    env = triggerer.environ()
    triggerer.terminate()
    triggerer.wait()
    services.start("triggerer", ["--skip-serve-logs"], env)
