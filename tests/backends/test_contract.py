"""What every backend must do. A new one joins by adding a fixture to `backend_site`."""

import json
import time

import psutil
import pytest

from benchfleet.backends.base import StepLog
from benchfleet.backends.driver import TrialDriver
from benchfleet.store.raw import Store
from benchfleet.trial.spec import Confidential
from tests.backends.site import GATED, PoolSite, processes_of
from tests.fakes.host_tree import governors_of
from tests.quality.verdicts import codes
from tests.scheduler.project import wait_for


@pytest.fixture
def site(backend_site):
    return backend_site


def put_back(site, driver):
    return wait_for(lambda: site.is_put_back(driver), "the host to be put back", 60)


def test_a_spec_goes_in_and_a_folder_comes_out(site):
    script = f"grep -h . {site.root}/sys/devices/system/cpu/cpu*/cpufreq/*; "
    script += """echo '{"samples": 5, "throughput": 5}'; echo é > "$OUT/a b" """
    driver = site.trial(script, keep=["a b"], env={"OUT": "{trial_dir}"})
    measured = site.measure(driver)
    assert (measured.status, measured.samples, codes(measured)) == ("succeeded", 5, set())
    assert site.file(measured, "output.log").split()[:2] == [b"performance"] * 2
    assert site.file(measured, "files/a b").decode() == "é\n"
    assert {"spec.json", "record.json", "events.jsonl", "host_samples.parquet"} <= measured.files.keys()
    assert driver.stored() == measured
    assert not (site.host_home / "host/outbox" / measured.trial_id).exists()
    assert put_back(site, driver)


def test_starting_a_step_twice_attaches_to_the_first(site):
    site.start_job(driver := site.trial(GATED))
    again = TrialDriver(driver.open_backend, driver.store, driver.spec)
    for step in ("provision", "cooldown", "measure"):
        again.start(step)
    site.open_gate()
    measured = again.measurement(site.take(again, "measure", "measure"))
    assert (site.starts(), measured.throughput, codes(measured)) == (1, 7, set())


def test_the_log_is_live_and_a_second_follower_goes_on_where_the_first_left(site):
    site.start_job(driver := site.trial(f"echo first; {GATED}"))
    heard = []
    log = StepLog(heard.append)
    assert driver.wait("measure", log, stop=lambda: "first" in "".join(heard)) is None
    site.open_gate()
    assert driver.wait("measure", log).ends_trial
    assert "".join(heard).split() == ["first", '{"throughput":', "7}"]


def test_cancelling_ends_a_job_that_ignores_sigterm_and_puts_the_host_back(site):
    site.start_job(driver := site.trial(f"trap '' TERM; setsid sleep 600 & {GATED}"))
    driver.cancel("Enough.")
    measured = driver.measurement(driver.wait("measure", StepLog()))
    assert (measured.status, measured.status_reason) == ("cancelled", "Enough.")
    assert put_back(site, driver)


def test_cancelling_ends_a_build_that_never_looks_up(site):
    steps = [["sh", "-c", f"echo started >> {site.shared}/diary; sleep 600"]]
    driver = site.trial("true", suite={"resources": {"slow": {"steps": steps}}}, needs=["slow"])
    driver.start("provision")
    wait_for(site.starts, "the build", 60)
    driver.cancel("Enough.")
    assert driver.measurement(driver.wait("provision", StepLog())).status_reason == "Enough."
    assert put_back(site, driver)


def test_restoring_stops_a_job_that_still_runs(site):
    site.start_job(driver := site.trial(GATED))
    assert driver.measurement(site.take(driver, "restore")).status == "cancelled"
    assert put_back(site, driver)


def test_a_host_left_alone_finishes_the_job_restores_itself_and_is_collected_later(site):
    site.start_job(left := site.trial(GATED, entry={"restore_after_s": 5}))
    time.sleep(6)
    assert governors_of(site.root) == ["performance"] * 2
    site.open_gate()
    assert put_back(site, left)

    site.store.write(f"campaigns/{left.spec.campaign_id}/campaign.json", b"{}")
    later = site.trial("true")
    later.collect_earlier(site.take(later, "provision"))
    assert (left.stored().throughput, codes(left.stored())) == (7, set())


def test_a_task_that_comes_back_after_the_host_restored_itself_does_not_run_the_job_again(site):
    site.start_job(driver := site.trial(GATED, entry={"restore_after_s": 5}))
    site.open_gate()
    assert put_back(site, driver)
    assert (driver.measurement(site.take(driver, "measure")).throughput, site.starts()) == (7, 1)


def as_in_a_campaign(driver, *earlier_steps):
    driver.spec.earlier_steps, driver.spec.can_be_resumed = list(earlier_steps), True
    return driver


def test_a_trial_whose_provisioning_was_undone_meanwhile_goes_no_further(site):
    driver = site.trial("true", entry={"restore_after_s": 1})
    site.take(driver, "provision")
    assert put_back(site, driver)
    measured = driver.measurement(site.take(as_in_a_campaign(driver, "provision"), "cooldown"))
    assert (measured.status, "no longer held" in measured.status_reason) == ("cancelled", True)


def test_a_task_that_is_tried_again_does_not_run_a_cancelled_job_again(site):
    site.start_job(driver := site.trial(GATED))
    driver.cancel("Enough.")
    assert put_back(site, driver)
    measured = driver.measurement(site.take(as_in_a_campaign(driver, "provision", "cooldown"), "measure"))
    assert (measured.status_reason, site.starts()) == ("Enough.", 1)
    assert "host_samples.parquet" in measured.files


@pytest.mark.parametrize("victims", ["the step", "the step and its supervisor"])
def test_a_trial_whose_processes_are_killed_is_cancelled_once_and_keeps_its_samples(site, victims):
    site.start_job(driver := site.trial(GATED))
    ours = {p.pid: p for p in processes_of(driver.spec.id) if "keep" in (p.info["cmdline"] or ())}
    supervisor, step = sorted(ours.values(), key=lambda process: process.ppid() in ours)
    for process in [step] if victims == "the step" else [supervisor, step]:
        process.kill()
    measured = driver.measurement(driver.wait("measure", StepLog()))
    assert (measured.status, measured.duration_s, site.starts()) == ("cancelled", None, 1)
    assert "died" in measured.status_reason
    assert "host_samples.parquet" in measured.files
    assert put_back(site, driver)


def test_a_daemon_with_its_own_session_and_environment_ends_with_a_killed_step(worker_site, tmp_path):
    daemon = f"setsid env -i /bin/sh -c 'echo $$ > {tmp_path}/daemon; exec /bin/sleep 120' &"
    script = f"({daemon}); until test -s {tmp_path}/daemon; do sleep 0.1; done; kill -KILL $PPID"
    assert worker_site.measure(worker_site.trial(script)).status == "cancelled"
    assert not psutil.pid_exists(int((tmp_path / "daemon").read_text()))


def test_preparation_does_not_outlive_a_supervisor_that_died_between_steps(site):
    site.take(driver := site.trial("true"), "provision", "drop_caches", "cooldown")
    for process in processes_of(driver.spec.id):
        process.kill()
    wait_for(lambda: not processes_of(driver.spec.id), "its end")
    driver.spec.earlier_steps = ["provision"]
    assert "not_prepared" in codes(driver.measurement(site.take(driver, "measure")))


def test_a_folder_waits_on_the_host_until_the_store_takes_it(site, tmp_path):
    (tmp_path / "blocked").write_text("a file where the store should be")
    driver = site.trial("echo hello")
    driver.store = Store(str(tmp_path / "blocked"))
    assert site.measure(driver).status == "succeeded"
    driver.store = site.store
    assert site.file(driver.measurement(site.backend().restore()), "output.log") == b"hello\n"
    assert driver.spec.id not in site.backend().restore().uncollected


def test_secrets_reach_the_job_and_are_on_no_disk_or_command_line(site, monkeypatch):
    monkeypatch.setenv("HF_LOGIN", "sesame-named")
    monkeypatch.setenv("AIRFLOW__CORE__FERNET_KEY", "sesame-withheld")
    for name in ("PGPASSWORD", "PGUSER", "AWS_ACCESS_KEY_ID", "BENCHFLEET_JOIN_KEY", "SLACK_URL"):
        monkeypatch.setenv(name, "sesame-withheld")
    (site.suite_dir / "broken.yaml").write_text("notify:\n  - env: SLACK_URL\njobs: [")
    env = {"API_TOKEN": "sesame-written", "PLAIN": "sesame-plain"}
    (site.suite_dir / "dag.py").write_text(json.dumps(env))
    (site.suite_dir / "other.yaml").write_text(json.dumps(env))
    script = f'env | grep -o sesame.* | sort > "$1/seen"; echo $API_TOKEN $HF_LOGIN; {GATED}'
    site.start_job(driver := site.trial(script, env=env, secrets=["HF_LOGIN"]))
    assert "sesame" not in str([process.info for process in psutil.process_iter(["cmdline"])])
    on_disk = b"".join(path.read_bytes() for path in (site.host_home / "host").rglob("*") if path.is_file())
    site.open_gate()
    measured = driver.measurement(site.take(driver, "measure"))
    assert (site.shared / "seen").read_text().split() == ["sesame-named", "sesame-plain", "sesame-written"]
    assert site.file(measured, "output.log").startswith(b"*** ***\n")
    assert b"sesame-" not in on_disk + b"".join(site.file(measured, name) for name in measured.files)


def test_a_suite_that_breaks_stops_the_next_trial_but_not_the_one_that_has_begun(site):
    begun = site.trial('echo "{\\"samples\\": $COUNT}"', env={"COUNT": "3"})
    site.take(begun, "provision")
    begun.spec.confidential = broken = Confidential(unreadable="line 3: a bracket is missing")
    assert site.measure(begun).samples == 3
    later = site.trial("true")
    later.spec.confidential = broken
    assert site.measure(later).status_reason == broken.unreadable


def test_resources_are_made_on_the_host_from_the_suites_folder(site):
    (site.suite_dir / "source").mkdir()
    (site.suite_dir / "source/in").write_text('{"throughput": 3}\n')
    resources = {"built": {"steps": [["cp", "in", "out"]], "copy_from": "source"}, "empty": {"venv": []}}
    script = 'cat "$BUILT/out"; "$VENV/bin/python" -c pass'
    driver = site.trial(script, suite={"resources": resources}, env={"BUILT": "{built}", "VENV": "{empty}"})
    measured = site.measure(driver)
    assert (measured.status_reason, measured.throughput) == (None, 3)


@pytest.mark.parametrize("backend_site", ["worker", "ssh"], indirect=True)  # A pool gives each its own node.
def test_trials_of_two_lanes_take_turns(site):
    site.start_job(first := site.trial(GATED))
    second = site.trial(GATED)
    second.spec.lane = "another"
    heard = []
    if site.entry:  # The copy of its folder would wait, and this test with it.
        second.spec.refused = "No."
    second.start("provision")
    assert second.wait("provision", StepLog(heard.append), stop=lambda: "Waiting" in "".join(heard)) is None
    site.open_gate()
    assert first.measurement(site.take(first, "measure")).status == "succeeded"
    site.take(first, "restore")
    assert second.wait("provision", StepLog()) is not None


def test_doctor_gets_the_hosts_own_answers(site):
    if isinstance(site, PoolSite):  # Its one node may still be held for the next trial.
        site.backend().allocations.give_back()
    checks = {check.name: check for check in site.backend(allow=["cpu_governor"]).diagnose()}
    assert "cpu_governor" in checks, checks
    assert checks["cpu_governor"].detail == "Now powersave and schedutil. Allowed."
    assert checks["Privileged helper"].ok
