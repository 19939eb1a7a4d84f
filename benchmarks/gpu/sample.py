"""Measure the real trials that `benchfleet sample` ships: a campaign of sample.yaml on the embedded Airflow.

rm -r include/sample
python benchmarks/gpu/sample.py sample-h100 include/sample --job llama --repetitions 3
python benchmarks/gpu/sample.py sample-h100 include/sample --job resnet50

The arguments are a name for this machine, the store to add the campaign to, and options of `benchfleet run`.
`--set gpu_count=0` rehearses on the CPU.

Raw files are shipped as they were written, so the campaign runs in a folder and under a host name that say
nothing of this machine. The name needs `unshare`, and holds only for the campaign's own processes.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROJECT = Path("/tmp/benchfleet-sample")
NOTE = "Sample shipped with benchfleet: measured on a real GPU, not on your hosts."
# These tie a campaign to the project and the Airflow that ran it, which the sample's user doesn't have.
LEFT_OUT = shutil.ignore_patterns("campaign.json", "expectations.json", "validated-*")


def make_project(host: str) -> None:
    include = PROJECT / "include"
    for name in ("expectations", "workloads"):
        shutil.copytree(HERE.parents[1] / "include" / name, include / name)
    (include / "suites").mkdir()
    shutil.copy(HERE / "sample.yaml", include / "suites")
    (include / "fleet.yaml").write_text(f"hosts:\n  {host}: {{}}\n")


def run_campaign(host: str, options: list[str]) -> int:
    named = ["unshare", "--map-root-user", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', host]
    command = [sys.executable, "-m", "benchfleet", "run", "sample", "--host", host, "--note", NOTE, *options]
    env = {name: value for name, value in os.environ.items() if not name.startswith("BENCHFLEET_")}
    env["BENCHFLEET_HOME"] = str(PROJECT / "home")
    return subprocess.run([*named, *command], cwd=PROJECT, env=env, check=False).returncode


def main(host: str, store: str, *options: str) -> int:
    PROJECT.mkdir()
    make_project(host)
    if exit_code := run_campaign(host, list(options)):
        print(f"{PROJECT} has the logs. Remove it before the next run.", file=sys.stderr)
        return exit_code
    campaigns = PROJECT / "home/raw/campaigns"
    shutil.copytree(campaigns, Path(store, "campaigns"), ignore=LEFT_OUT, dirs_exist_ok=True)
    shutil.rmtree(PROJECT)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
