import json
import os
import subprocess
import sys

import pytest

from tests.studies.studies import STUDIES, cases, suite


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDIES)
def test_the_small_form_runs_through_airflow_into_the_warehouse(name, tmp_path):
    (tmp_path / "root").mkdir()
    env = os.environ | {
        "BENCHFLEET_HOME": str(tmp_path / "home"),
        "BENCHFLEET_HOST_ROOT": str(tmp_path / "root"),
    }

    def benchfleet(*arguments):
        command = [sys.executable, "-m", "benchfleet", *arguments]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    variables = {"size": "small"} | ({"wrappers": "none,strace"} if name == "cat" else {})
    benchfleet("run", name, "--repetitions", "1", *(f"--set={n}={value}" for n, value in variables.items()))
    rows = json.loads(benchfleet("sql", "SELECT * FROM results", "--format", "json"))
    assert sorted(row["case_id"] for row in rows) == sorted(case.id for case in cases(name, **variables))
    for row in rows:
        assert (row["suite"], row["status"], row["gpu_count"]) == (name, "succeeded", 0)
        assert row["verdict"] == "trusted"
        assert row["throughput"] > 0 and row["batch_size"] > 0
        assert (row["time_to_target_s"] is not None) == (name == "mlperf-ssd")
    benchfleet("report", "--suite", name)
    table = (tmp_path / "report.html").read_text().partition("<main>")[2].partition("</table>")[0]
    assert f"<h2>{suite(name).tables[0].title}: program builtin, size small</h2>" in table
    assert '<td class="number"><a href="#' in table  # A figure, which leads to its case's history.
    if name == "cat":
        assert len(json.loads(benchfleet("sql", "SELECT * FROM wrapper_overhead", "--format", "json"))) == 1
