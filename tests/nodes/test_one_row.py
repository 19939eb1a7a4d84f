"""From the folders of two nodes to one row, a page and an import."""

import multiprocessing
import shutil

import pytest

from benchfleet.backends.driver import seal_folder
from benchfleet.results.results import Results
from benchfleet.schema.measurement import Finding
from benchfleet.schema.raw_format import PartOfTrial
from benchfleet.suite.fleet import Host
from benchfleet.trial import steps
from benchfleet.trial.spec import Placement
from tests.ingest.homes import correct_a_formula
from tests.quality.verdicts import codes
from tests.trial.conftest import Machine
from tests.web.site import Site

pytestmark = pytest.mark.heavy
NODES = ["cool", "<hot>"]
POWERS_W = [100.0, 250.0]
SCRIPTS = [
    "say phase=warmup; sleep 0.3; say phase=train epoch=1; sleep 0.6; say samples=700; echo first",
    "sleep 0.5; say accuracy=0.9; echo last; echo kept > $1/notes",
]
SHARED = Finding(code="node_shared", verdict="trusted", evidence="It had company.", remedy="Ask for it all.")


@pytest.fixture(scope="module")
def node_folders(tmp_path_factory):
    """As two machines left them. The first reported the work, and the second the score."""
    machines = [Machine(tmp_path_factory.mktemp("node")) for _ in NODES]
    users = [m.add_gpu(power_w=power_w).users for m, power_w in zip(machines, POWERS_W, strict=True)]
    script = "".join(f"[ $2 = {n} ] && {{ echo $$ > {users[n]}; {SCRIPTS[n]}; }}\n" for n in (0, 1)) + "true"
    job = {"gpus": 1, "nodes": 2, "target_accuracy": 0.8, "keep": ["notes"]}
    spec = machines[0].trial(script, arguments=["{trial_dir}", "{node_rank}"], host="pool", **job)
    processes = []
    for rank, machine in enumerate(machines):
        placement = Placement(nodes=NODES, rank=rank, findings=[SHARED])
        entry = Host(price_usd_per_hour=2, grid_g_co2_per_kwh=300 if rank else 100)
        own = spec.model_copy(update={"placement": placement, "entry": entry})
        fork = multiprocessing.get_context("fork")
        processes.append(fork.Process(target=steps.measure, args=(machine.worker(), own)))
        processes[-1].start()
    for process in processes:
        process.join(120)
    return [machine.settings.home / "host/outbox" / spec.id for machine in machines]


@pytest.fixture
def folder(node_folders, tmp_path):
    shutil.copytree(node_folders[0], tmp_path / "trial")
    shutil.copytree(node_folders[1], tmp_path / "trial/nodes/1")
    return tmp_path / "trial"


def test_work_and_scores_count_once_and_energies_are_summed_at_their_times(folder):
    whole = seal_folder(folder)
    assert (whole.status, whole.samples, whole.accuracy, whole.converged) == ("succeeded", 700, 0.9, True)
    assert whole.gpu_power_mean_w == pytest.approx(350, rel=0.05)
    assert whole.gpu_energy_to_target_j == pytest.approx(350 * whole.time_to_target_s, rel=0.1)
    assert whole.epochs[0].gpu_energy_j == pytest.approx(350 * whole.epochs[0].duration_s, rel=0.1)
    assert (whole.gpu_count, [node.gpu_count for node in whole.node_results]) == (2, [1, 1])
    cool_j, hot_j = (node.gpu_energy_j for node in whole.node_results)
    assert whole.co2_g == pytest.approx((100 * cool_j + 300 * hot_j) / 3.6e6)
    assert not {"accuracy", "time_to_target_s", "gpu_energy_to_target_j"} & whole.unmeasured.keys()
    evidence = {finding.code: finding.evidence for finding in whole.findings}
    assert evidence["node_shared"] == "Nodes cool, <hot>: It had company."
    assert evidence["files_not_kept"].startswith("Node cool: ")


@pytest.mark.parametrize("lost", [0, 1])
def test_without_one_nodes_folder_the_sums_are_null_and_name_it(folder, lost):
    for path in (folder / "nodes/1" if lost else folder).iterdir():
        if path.name != "nodes":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    whole = seal_folder(folder)
    for name in ("gpu_energy_j", "gpu_idle_power_w", "cost_usd", "co2_g", "gpu_temp_max_c"):
        assert getattr(whole, name) is None
        assert whole.unmeasured[name].startswith(f"Node {NODES[lost]} ")
    assert (whole.gpu_count, whole.node_count, whole.samples) == (None, 2, 700 if lost else None)
    assert {phase.gpu_energy_j for phase in whole.phases} <= {None}
    assert [node.gpu_energy_j is None for node in whole.node_results] == [lost == 0, lost == 1]
    assert "node_missing" in codes(whole)


def test_one_nodes_folder_is_not_a_trial(home, node_folders, tmp_path):
    for rank, folder in enumerate(node_folders):
        with pytest.raises(PartOfTrial):
            seal_folder(shutil.copytree(folder, tmp_path / str(rank)))
        assert "is not in its place" in str(home.take("measurement", folder))
    assert home.rows("SELECT * FROM results") == []


def test_an_import_is_one_row_with_a_page_and_is_derived_again(home, folder, monkeypatch, tmp_path):
    home.take("measurement", folder)
    [(trial_id, nodes, energy_j, co2_g)] = home.rows(
        "SELECT trial_id, nodes, gpu_energy_j, co2_g FROM results"
    )
    assert nodes == "cool,<hot>"
    assert home.rows("SELECT SUM(gpu_energy_j) FROM trial_nodes") == [(pytest.approx(energy_j),)]
    assert home.rows("SELECT node FROM trial_gpus ORDER BY position") == [(name,) for name in NODES]

    site = Site(home.settings)
    assert [row["Node"] for row in site.table("trial", "nodes", id=trial_id)] == NODES
    for node, said, power_w in zip(NODES, ("first", "last"), POWERS_W, strict=True):
        html = site.html("trial", id=trial_id, node=node)
        assert f"\n{said}\n" in html and "<hot>" not in html
        assert site.figures("trial", id=trial_id, node=node)[0]["data"][0]["y"][0] == power_w
    assert site.client.get("/raw", params={"id": trial_id, "name": "nodes/1/files/notes"}).text == "kept\n"
    readings = Results().timeline(trial_id).groupby("device")["power_w"].max()
    assert list(readings[["cool: GPU 0", "<hot>: GPU 0"]]) == POWERS_W

    # Another project imports the folder as the store has it.
    stored = shutil.move(home.settings.home / "raw", tmp_path / "elsewhere")
    home.lose_warehouse()
    correct_a_formula(monkeypatch)
    home.take("measurement", stored)
    assert home.rows("SELECT gpu_energy_j, co2_g FROM results") == [pytest.approx((energy_j, 2 * co2_g))]
