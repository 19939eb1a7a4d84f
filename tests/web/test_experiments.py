"""Finished experiments can be found again, and lead to Why."""

import pytest

from benchfleet.store.warehouse.load import load_outcome
from benchfleet.suite.experiment import as_form
from tests.campaign.experiments.lab import Lab, Repository
from tests.campaign.experiments.test_sameness import training
from tests.campaign.experiments.test_tune import Transformer
from tests.store.warehouse.trials import history
from tests.web.site import HOSTILE, Site
from tests.web.test_permissions import Denied


def loaded(lab, config, **options):
    lab.run(config, **options)
    (site := Site(lab.settings)).load(lab.trials)
    load_outcome(site.warehouse, lab.outcome)
    return site


def bisected(lab, folder):
    """Returns the site, and five commits of which the fourth is slower."""
    repository = Repository(folder / "code")
    job = {"name": "train", "command": ["python", "{code}/train.py"]}
    lab.write(resources={"code": {"repository": str(repository.folder)}}, jobs=[job])
    commits = [repository.commit(f"Change {number} {HOSTILE}") for number in range(5)]
    lab.job = lambda trial: {"duration_s": 110.0 if commits.index(trial.side.name) >= 3 else 100.0}
    return loaded(lab, as_form(resource="code", good="main~4", bad="main")), commits


def compared(lab, **options):
    lab.write(variables={"size": 1}, jobs=[{"name": "train", "command": ["train", "{size}"]}])
    lab.job = lambda trial: {"duration_s": 100.0 + 20 * (trial.side.name == "2")}
    return loaded(lab, as_form(vary="size=1,2"), **options)


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


def test_a_bisection_is_listed_and_its_tables_have_its_commits(lab, tmp_path):
    site, commits = bisected(lab, tmp_path)
    [listed], named = site.table("experiments", "experiments"), {"id": lab.campaign.id}
    assert (listed["Outcome"], listed["Experiment"]) == ("found", "Bisection of code in nightly")
    first, *others = site.table("experiments", "commits", **named)
    assert (first["Commit"], len(others)) == (commits[3], 4) and "Change 3" in first["Notes"]
    for path in ("experiments", "campaign"):
        sides = {row["Trial"]: row["Commit"] for row in site.table(path, "trials", **named)}
        assert sides == {trial.id: trial.side.name for trial in lab.added}
        assert "<img" not in site.html(path, **named)
    assert "took 100 s, and then 110 s" in site.html(site.link("Why", "experiments", **named))


def test_a_bisection_of_values_has_a_table_of_them(lab):
    lab.write(variables={"size": 1}, jobs=[{"name": "train", "command": ["train", "{size}"]}])
    lab.job = lambda trial: {"duration_s": 100.0 + 20 * (trial.case.parameters["size"] > 2)}
    site, named = loaded(lab, as_form(bisect_vary="size=1,2,4,8")), {"id": lab.campaign.id}
    assert site.table("experiments", "values", **named)[0]["Value"] == "4"
    assert {row["Value"] for row in site.table("experiments", "trials", **named)} == {"1", "2", "4", "8"}
    assert "took 100 s, and then 120 s" in site.html(site.link("Why", "experiments", **named))


def test_the_results_of_an_ab_are_found_from_its_campaign_and_from_last_night(lab):
    site, named = compared(lab), {"id": lab.campaign.id}
    results = site.link("Its results", "campaign", **named)
    assert results == site.link("Open it", "", campaign=lab.campaign.id)
    [row] = site.table("experiments", "pairs", **named)
    assert (row["Outcome"], float(row["Ratio"])) == ("worse", pytest.approx(1.2))
    assert "took 100 s, and then 120 s" in site.html(site.link("Why", results))

    hidden = Site(lab.settings, Denied("nightly", "results"))
    hidden.load(history([100], suite="other"))
    assert hidden.client.get(results).status_code == 404 and "nightly" not in hidden.html("experiments")


def test_an_ab_draws_both_curves(lab):
    job = {"name": "train", "command": ["train", "{size}"], "probe": True}
    lab.write(variables={"size": "1"}, jobs=[job])
    lab.job = training(90, 1.05, samples_per_step=4.0)
    site = loaded(lab, as_form(vary="size=1,<img src=x>"))
    [row] = site.table("experiments", "pairs", id=lab.campaign.id)
    assert (row["Learning"], row["Work"]) == ("differs", "differs") and "4 samples a step" in row["Notes"]
    [chart] = site.figures("experiments", id=lab.campaign.id)
    baseline, other = chart["data"]
    assert other["y"] == pytest.approx([1.05 * loss for loss in baseline["y"]]) and len(baseline["y"]) == 10
    assert "<img" not in other["name"]


def test_a_trial_leads_to_why_for_another_of_its_job(site):
    site.load(trials := [*history([100, 150]), *history([300], "b"), *history([100], job="bert")])
    choice = site.link("Why it differs from another", "trial", id=trials[5].trial_id)
    offered = site.table("why", "trials", b=trials[5].trial_id)
    assert [(row["Host"], round(float(row["Duration (s)"]), -1)) for row in offered] == [
        ("a", 150),
        ("a", 100),
        ("b", 300),
    ]
    assert "and then 150" in site.html(site.link(offered[1]["Trial"], choice)).replace("149.", "150.")


def test_an_undecided_experiment_is_loaded_and_listed(lab):
    site = compared(lab, stop_after=3)
    assert lab.outcome.answer.remedy == "resume"
    assert [row["Outcome"] for row in site.table("experiments", "experiments")] == ["undecided"]


def test_a_tuning_shows_its_settings_and_keeps_the_lines_to_paste_as_code(lab):
    Transformer(lab)
    site = loaded(lab, as_form(tune_vary=[f"mask=causal,{HOSTILE.replace(',', '')}"]))
    [listed], named = site.table("experiments", "experiments"), {"id": lab.campaign.id}
    assert listed["Experiment"] == "Tuning of train in nightly" and "bf16()" not in listed["Answer"]
    winner = site.table("experiments", "settings", **named)[0]
    assert (winner["Changes"], winner["Outcome"]) == ("bf16,fused_optimizer,compile", "recommended")
    assert winner["Changes"] in {row["Side"] for row in site.table("campaign", "trials", **named)}
    assert "<pre>  bf16()\n" in (html := site.html("experiments", **named)) and "<img" not in html
