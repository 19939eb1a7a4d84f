"""`ab` on a real scheduler, a real repository and a real PyTorch script that has no seed."""

import pytest

from benchfleet.airflow.client import reparse_dags
from benchfleet.suite.experiment import as_form
from tests.campaign.experiments.lab import Repository
from tests.scheduler.test_finding_the_commit import short_trials_count  # noqa: F401

# It updates by hand, since making an optimiser takes seconds of imports.
SCRIPT = """
import time, torch
from torch import nn
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))
while True:
    x = torch.randn(32, 8)
    model.zero_grad()
    error = model(x) - x.sum(1, keepdim=True)
    ({loss}).backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.01 * weight.grad
    time.sleep({sleep_s})
"""
BRANCHES = {
    "harmless": "(error * error / 3).sum() * 3 / len(error)",
    "wrong": "(error[:16] ** 2).mean()",
    "nan": "(error**2).mean() * float('nan')",
}


@pytest.mark.xdist_group("experiments")
@pytest.mark.usefixtures("short_trials_count")
def test_a_faster_commit_passes_only_if_it_learns_the_same(embedded, tmp_path):
    repository = Repository(tmp_path / "code")
    repository.commit("Train", SCRIPT.format(loss="(error**2).mean()", sleep_s=0.15))
    for branch, loss in BRANCHES.items():
        repository.git("checkout", "-b", branch, "main")
        repository.commit("Go faster", SCRIPT.format(loss=loss, sleep_s=0.01))
    job = {"name": "train", "command": ["{python}", "{code}/train.py"], "gpus": 0}
    job |= {"probe": {"stop_after_steps": 10}}
    resources = {"code": {"repository": str(repository.folder), "revision": "{rev}"}}
    embedded.project.write_suite("gated", job, resources=resources, variables={"rev": "main"})
    reparse_dags(embedded.api)

    answers = {}
    for branch, state in {"harmless": "success", "wrong": "failed", "nan": "failed"}.items():
        run = embedded.trigger("gated", **as_form(vary=f"rev=main,{branch}"))
        assert embedded.end_of(run) == state
        answers[branch] = run.answer()
    stored = embedded.rows(
        "SELECT e.value, e.outcome, r.learning, r.ratio > 1 AS is_faster FROM experiments e "
        "JOIN ab_results r USING (campaign_id) WHERE e.suite = 'gated' ORDER BY e.value"
    )
    assert [tuple(row.values()) for row in stored] == [
        ("harmless", "passed", "within noise", True),
        ("nan", "crashes", "differs", None),
        ("wrong", "changed", "differs", True),
    ]
    assert "Work: the same samples, FLOPs, trained parameters." in answers["harmless"].summary
    assert "Learning: differs: from step 1, the gradients of" in answers["wrong"].summary
    assert "rev=nan diverges, and rev=main runs" in answers["nan"].summary
