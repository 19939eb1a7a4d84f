"""What is copied to an SSH host, what following a job costs it, and how soon a cancelled job ends.

python -m benchmarks.ssh_cost      Starting the SSH hosts needs root.
"""

import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchfleet.trial.launch.process import has_trial_id
from tests.backends.site import processes_of
from tests.backends.test_campaigns import Laptop
from tests.scheduler.project import wait_for
from tests.servers.sshd import SshHost, python_prefixes

WINDOW_S = 60
LINES_PER_S = 10
CHATTY = f"""
import json, time
while True:
    print(json.dumps({{"throughput": 100, "loss": 0.5}}))
    time.sleep(1 / {LINES_PER_S})
"""


def cpu_s(processes):
    """From Linux's CPU clock of each process: the usual times count in hundredths of a second."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def main(stack):
    def folder():
        return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bf-")))

    hosts = [stack.enter_context(SshHost(folder(), f"h{n}", python_prefixes()[0])) for n in (1, 2)]
    laptop = Laptop(folder(), folder(), hosts)
    job = {"name": "chatty", "command": ["{python}", "-c", CHATTY], "gpus": 0}
    laptop.project.write_suite("chatty", job, hosts=["h1"])
    stack.callback(laptop.airflow.stop)
    laptop.airflow.start()
    run = laptop.trigger("chatty")
    [job] = wait_for(lambda: hosts[0].processes("time.sleep(1 /"), "the job")
    time.sleep(10)

    [packed] = laptop.settings.home.glob("bundles/*.tar.gz")
    unpacked_bytes = sum(path.stat().st_size for path in hosts[0].home.glob(".benchfleet/host-side/**/*"))
    print(f"The host side: {packed.stat().st_size / 1e6:.1f} MB to copy, {unpacked_bytes / 1e6:.0f} MB there")

    trial_id = job.environ()["BENCHFLEET_TRIAL_ID"]
    measuring = {process for process in processes_of(trial_id) if not has_trial_id(process.pid, trial_id)}
    following = set(hosts[0].processes("")) - measuring - {job}
    before_s = cpu_s(following), cpu_s(measuring)
    time.sleep(WINDOW_S)
    assert set(hosts[0].processes("")) == {job, *following, *measuring}, "a process came or went"
    for name, processes, began_s in zip(
        ("SSH and the log", "Supervisor and sampler"), (following, measuring), before_s, strict=True
    ):
        print(f"{name}: {100 * (cpu_s(processes) - began_s) / WINDOW_S:.2f}% of a core")

    cancelled_s = time.monotonic()
    run.cancel()
    job.wait(60)
    print(f"From cancelling the campaign to its job's end: {time.monotonic() - cancelled_s:.1f} s")


if __name__ == "__main__":
    with ExitStack() as cleanup:
        main(cleanup)
