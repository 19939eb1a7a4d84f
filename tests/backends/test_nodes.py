"""Jobs that span a set of two real SSH hosts. Each has a fake GPU of 200 W, and h2's clocks are wrong."""

import json
import shutil
import socket
from datetime import UTC, datetime
from uuid import uuid4

import pytest

from benchfleet.airflow.connections import backend_of
from benchfleet.backends.base import StepLog
from benchfleet.backends.driver import TrialDriver, collect_all
from benchfleet.campaign.specs import spec_of
from benchfleet.ingest.pipeline import derive_again
from benchfleet.suite.campaign import TrialConfig
from benchfleet.suite.fleet import Fleet
from benchfleet.trial.spec import master_port
from tests.backends.site import Site, processes_of
from tests.quality.verdicts import codes, validated
from tests.scheduler.project import wait_for

WRONG_CLOCKS = """import time
monotonic, unix = time.monotonic, time.time
time.monotonic, time.time = lambda: monotonic() + 5000, lambda: unix() - 300
"""
WAITING = 'echo started >> "$1/diary"; sleep 600'
PLACEHOLDERS = ["{node_rank}", "{node_count}", "{master_addr}", "{master_port}"]


class Pair(Site):
    def fleet(self, **entry):
        h1, h2 = (host.entry | {"price_usd_per_hour": 1800 * n} for n, host in enumerate(self.hosts, 1))
        return Fleet(hosts={"h1": h1, "h2": h2, "pair": {"nodes": ["h1", "h2"]} | entry})

    def backend(self, name="pair"):
        return backend_of(self.settings, name, self.fleet().hosts[name])

    def trial(self, script, entry=None, suite=None, **job):
        (self.suite_dir / "job.sh").write_text(f'rank=$2; say() {{ echo "{{$1}}"; }}\n{script}\n')
        command = ["sh", "job.sh", str(self.shared), *PLACEHOLDERS]
        job = {"name": "job", "command": command, "gpus": 0, "nodes": 2} | job
        config = TrialConfig(suite="test", host="pair", job=job, **suite or {})
        now = datetime.now(UTC)
        trial = config.trial(self.suite_dir / "dag.py", self.fleet(**entry or {}), uuid4().hex, now, "manual")
        spec = spec_of(trial, self.settings, now, lane="lane")
        return TrialDriver(lambda: backend_of(self.settings, "pair", trial.entry), self.store, spec)

    def run(self, driver, step="measure"):
        """One step alone, which is quicker than all five."""
        return driver.measurement(self.take(driver, step))

    def nothing_is_left(self, driver):
        return wait_for(lambda: not processes_of(driver.spec.id), "the trial's processes to end", 60)


@pytest.fixture
def pair(tmp_path, control_home, ssh_hosts):
    first, second = ssh_hosts
    (shared := first.shared / tmp_path.name).mkdir()
    shared.chmod(0o777)
    (skew := second.folder / "fakes/sitecustomize.py").write_text(WRONG_CLOCKS)
    try:
        with Pair(tmp_path, control_home, "pair", {}, first.root, shared, None) as site:
            site.hosts = ssh_hosts
            yield site
    finally:
        skew.unlink()
        for host in ssh_hosts:
            shutil.rmtree(host.home / ".benchfleet/host/outbox", ignore_errors=True)


def statuses(measured):
    return [node.status for node in measured.node_results]


def test_two_nodes_make_one_trusted_row_whose_energy_is_their_sum(pair):
    # Only the last rank reports, and it ends a second before the first.
    script = """echo $$ > $FAKE_GPU_USER; echo "$2 $3 $4 $5"
    if [ $rank = 0 ]; then until [ -e "$1/reported" ]; do sleep 0.05; done; sleep 1; exit; fi
    say '"phase": "warmup"'; sleep 0.5; say '"phase": "train"'; sleep 1; say '"samples": 600, "loss": 0.5'
    say '"phase": "teardown"'; touch "$1/reported"
    """
    driver = pair.trial(script, gpus=1, global_batch_size=64, suite={"cooldown": {"fixed_s": 0}})
    measured = pair.measure(driver)
    assert (measured.nodes, measured.node_count, measured.gpu_count) == ("h1,h2", 2, 2)
    assert (measured.status, measured.samples, measured.batch_size) == ("succeeded", 600, 32)
    for rank, name in enumerate(["output.log", "nodes/1/output.log"]):
        said = f"{rank} 2 127.0.0.1 {master_port(measured.trial_id)}\n"
        assert pair.file(measured, name).decode().startswith(said)

    energies_j = [node.gpu_energy_j for node in measured.node_results]
    assert energies_j == pytest.approx([200 * measured.duration_s] * 2, rel=0.05)
    assert measured.gpu_energy_j == pytest.approx(sum(energies_j))
    assert measured.cost_usd == pytest.approx(1.5 * measured.duration_s)
    assert [gpu.node for gpu in measured.gpus] == ["h1", "h2"]

    _, warmup, train, teardown = measured.phases
    assert min(warmup.duration_s / 0.5, train.duration_s, teardown.duration_s) > 0.7
    assert train.gpu_energy_j == pytest.approx(400 * train.duration_s, rel=0.1)
    assert sum(phase.gpu_energy_j for phase in measured.phases) == pytest.approx(measured.gpu_energy_j)
    assert measured.gpu_energy_per_sample_j == pytest.approx(train.gpu_energy_j / 600)

    assert codes(measured) == set()
    again = derive_again(measured, pair.store)
    assert again is not measured
    assert again == measured
    assert validated(measured).verdict == "trusted"
    assert pair.nothing_is_left(driver)


def test_a_job_that_fails_on_one_node_ends_the_other(pair):
    script = f"""if [ $rank = 0 ]; then {WAITING}; fi
    until [ -e "$1/diary" ]; do sleep 0.05; done; echo no data; exit 3"""
    measured = pair.run(driver := pair.trial(script))
    assert (measured.status, measured.exit_code) == ("failed", 3)
    assert measured.status_reason == "Node h2: Exited with 3. Its last line: no data"
    assert statuses(measured) == ["cancelled", "failed"]
    assert measured.node_results[0].status_reason == "Ended because node h2 failed."
    assert pair.nothing_is_left(driver)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_node_that_is_killed_ends_the_other(pair, victim):
    pair.take(driver := pair.trial(WAITING), "provision")
    driver.start("measure")
    wait_for(lambda: pair.starts() == 2, "both jobs", 60)
    pair.hosts[victim].reboot()
    wait_for(lambda: not pair.hosts[1 - victim].processes("sleep 600"), "the other job to end", 60)
    measured = driver.measurement(driver.wait("measure", StepLog()))
    assert (measured.status, measured.cost_usd, pair.starts()) == ("cancelled", None, 2)
    assert measured.status_reason.startswith(f"Node h{victim + 1}: The trial's process died")
    assert measured.node_results[1 - victim].status_reason == f"Ended because node h{victim + 1} vanished."
    assert not pair.take(driver, "restore").problems
    assert pair.nothing_is_left(driver)


def test_a_build_that_fails_on_one_node_ends_the_build_on_the_other(pair):
    build = ["sh", "-c", 'if [ "$(hostname)" = h1 ]; then sleep 600; fi; echo broken; exit 1']
    driver = pair.trial("true", suite={"resources": {"built": {"steps": [build]}}}, needs=["built"])
    measured = pair.run(driver, "provision")
    assert (measured.status, statuses(measured)) == ("failed", ["cancelled", "failed"])
    assert measured.status_reason.startswith("Node h2: resource built")
    assert pair.nothing_is_left(driver)


def test_the_batch_size_is_the_largest_that_fits_on_every_node(pair):
    # As in a real job, the node with room hangs while the other runs out of memory.
    script = """test "$SIZE" -le 2 && echo "$SIZE" && exit
    if [ $rank = 0 ]; then sleep 600; fi; echo CUDA out of memory; exit 1"""
    rule = {"largest_that_fits": {"min": 1, "max": 3}}
    measured = pair.run(pair.trial(script, batch_size=rule, env={"SIZE": "{batch_size}"}))
    assert (measured.status_reason, measured.batch_size) == (None, 2)
    assert {pair.file(measured, name) for name in ("output.log", "nodes/1/output.log")} == {b"2\n"}


def test_a_node_that_never_comes_is_named_with_the_port_and_strangers_are_ignored(pair):
    driver = pair.trial("true", entry={"down_after_s": 4})
    driver.backend._members[1].backend.start = lambda *_: None
    driver.start("measure")
    port = master_port(driver.spec.id) + 1

    def is_turned_away():
        with socket.socket() as stranger:
            if stranger.connect_ex(("127.0.0.1", port)) == 0:
                stranger.sendall(b"benchfleet another-trial measure 1\n")
                return stranger.recv(1) == b""
        return False

    wait_for(is_turned_away, "rank 0 to listen", 60)
    pair.backend("h1").follow(driver.spec.id, "measure", StepLog(), lambda: False)
    assert not collect_all(driver.backend, pair.store, [driver.spec.id])
    assert driver.stored().status == "cancelled"
    assert "Node h2 didn't come in 4 s" in driver.stored().status_reason
    assert f"127.0.0.1 on port {port}" in driver.stored().status_reason


def test_one_nodes_folder_is_never_collected_as_the_whole_trial(pair, tmp_path):
    driver = pair.trial("""say '"throughput": 7'""")
    trial_id, outbox = driver.spec.id, pair.hosts[1].home / ".benchfleet/host/outbox"
    pair.take(driver, "measure")
    for alone in (pair.backend("h1"), pair.backend("h2"), pair.trial("true", nodes=1).backend):
        assert collect_all(alone, pair.store, [trial_id]) == [trial_id]
    assert driver.stored() is None

    copy = shutil.copytree(outbox / trial_id, tmp_path / "copy")
    assert not collect_all(pair.backend(), pair.store, [trial_id])
    whole = driver.stored()
    assert (whole.throughput, codes(whole), statuses(whole)) == (7, {"several_nodes"}, ["succeeded"] * 2)

    shutil.copytree(copy, outbox / trial_id)  # As if h2 had been out of reach when it was told to discard it.
    assert not collect_all(pair.backend(), pair.store, [trial_id])
    assert driver.stored() == whole


def test_a_job_of_one_node_takes_the_first_host_and_its_own_variable_wins(pair):
    driver = pair.trial('echo "$2 $3 $4"', nodes=1, variables={"master_addr": "mine"})
    measured = pair.run(driver)
    assert (measured.nodes, measured.node_count, statuses(measured)) == ("h1", 1, ["succeeded"])
    assert pair.file(measured, "output.log") == b"0 1 mine\n"
    assert json.loads(measured.parameters) == {"master_addr": "mine"}
    assert derive_again(measured, pair.store) == measured
