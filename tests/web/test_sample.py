import gzip
import re

import pytest

from benchfleet.campaign.rebuild import stored_campaign, stored_campaigns
from benchfleet.campaign.sample import SAMPLE, load_sample, remove_sample
from benchfleet.ingest.pipeline import Ingest
from benchfleet.settings import SHIPPED, Settings
from benchfleet.store.warehouse.query import run_sql
from tests.store.warehouse.trials import trial
from tests.web.site import Site


@pytest.fixture(scope="module")
def sample_site(tmp_path_factory):
    """For tests that change nothing."""
    home = tmp_path_factory.mktemp("sample")
    load_sample(Ingest(settings := Settings(home, home)))
    return Site(settings)


def test_the_sample_loads_once_is_labelled_and_can_be_removed(each_site):
    each_site.load([own := trial()])
    store, warehouse = each_site.store, each_site.warehouse
    trials, new = load_sample(Ingest(each_site.settings))
    assert trials == new >= 20 and load_sample(Ingest(each_site.settings)) == (trials, 0)
    query = (
        f"SELECT source, suite, host, campaign_id, trial_id FROM results WHERE trial_id <> '{own.trial_id}'"
    )
    assert all(name.startswith("sample") for row in run_sql(warehouse, query)[1] for name in row)
    assert sum(len(campaign.trials) for campaign in stored_campaigns(store, warehouse, [])) == trials
    for path in ("", "history", "compare", "fleet"):
        assert "not your results" in each_site.html(path, suite="sample")
    assert "not your results" in each_site.html("campaign", id=min(SAMPLE.glob("campaigns/*")).name)
    assert [row["Case"] for row in each_site.table("compare", "comparison")] == ["nightly/resnet on a"]

    assert remove_sample(store, warehouse) == trials
    assert run_sql(warehouse, "SELECT trial_id FROM results")[1] == [(own.trial_id,)]
    assert not any(campaign.trials or campaign.close for campaign in stored_campaigns(store, warehouse, []))
    assert "not your results" not in each_site.html("history")
    assert run_sql(warehouse, "SELECT suite FROM changes UNION SELECT suite FROM sick_hosts")[1] == []


def test_an_earlier_versions_sample_is_removed_too(site):
    earlier = trial(source="sample", suite="sample", campaign_id="sample-earlier")
    site.store.write_measurement(earlier)
    site.load([earlier])
    assert remove_sample(site.store, site.warehouse) == 1
    assert site.store.children("campaigns") == []


def test_deriving_a_real_trial_again_keeps_it_the_samples(sample_site):
    shipped = next(SAMPLE.glob("campaigns/*/trials/*/probe.jsonl")).parent
    batch = stored_campaign(shipped.parents[1].name, sample_site.store, sample_site.warehouse, [])
    batch.trials[:] = [one.model_copy(update={"throughput": None}) for one in batch.trials[:2]]
    Ingest(sample_site.settings).derive(batch)
    assert all(one.throughput for one in batch.trials)
    assert {(one.source, one.airflow_path) for one in batch.trials} == {("sample", None)}


@pytest.mark.parametrize(
    ("job", "by", "baseline", "outcome"),
    [("resnet50", "precision", "tf32", "better"), ("llama", "attention", "sdpa", "worse")],
)
def test_its_comparisons_decide_on_every_metric(sample_site, job, by, baseline, outcome):
    rows = sample_site.table("compare", "comparison", job=job, by=by, baseline=baseline)
    assert len(rows) >= 3 and {row["Outcome"] for row in rows} == {outcome}


def test_why_names_attention_for_the_manuals_two_trials(sample_site):
    page = (SHIPPED / "docs/try-it.md").read_text(encoding="utf-8")
    before, after = re.search(r"benchfleet why (\S+) (\S+)", page).groups()
    first = sample_site.table("why", "why", a=before, b=after)[0]
    assert first["Kind"] == "operator" and re.search(r"softmax.* in place of .*attention", first["What"])
    assert float(first["Share of the difference (%)"]) > 90


def test_a_trials_page_says_where_its_step_goes(sample_site):
    rows = sample_site.table("trial", "step-parts", id="sample-20261230T054642-d5d9-sample-h100-1")
    assert ("attention" in rows[1]["What"], rows[1]["To try next"]) == (
        True,
        "F.scaled_dot_product_attention",
    )


def test_a_real_trial_has_four_panels_on_one_time_axis(sample_site):
    query = "SELECT trial_id, throughput, gpu_temp_max_c FROM trusted_results WHERE job = 'resnet50' LIMIT 1"
    trial_id, throughput, hottest_c = run_sql(sample_site.warehouse, query)[1][0]
    figure, *over_steps = sample_site.figures("trial", id=trial_id)
    assert [one["layout"]["yaxis"]["title"]["text"] for one in over_steps] == ["Step time (ms)", "Loss"]
    titles = [
        axis["title"]["text"] for name, axis in figure["layout"].items() if re.fullmatch(r"yaxis\d", name)
    ]
    assert titles == ["Power<br>(W)", "Temperature<br>(°C)", "Utilisation<br>(%)", "Throughput<br>(images/s)"]
    drawn = {trace.get("yaxis"): trace["y"] for trace in figure["data"]}
    assert max(drawn["y3"]) == hottest_c and min(drawn["y5"]) <= throughput * 1.02 <= max(drawn["y5"]) * 1.04
    assert {"setup", "warmup", "train"} <= {trace["name"] for trace in figure["data"]}


def test_the_sample_has_no_path_of_the_machine_that_made_it():
    texts = [path.read_text() for path in SAMPLE.rglob("*") if path.suffix in (".json", ".jsonl", ".log")]
    texts += [gzip.decompress(path.read_bytes()).decode() for path in SAMPLE.rglob("*.gz")]
    paths = {path for text in texts for path in re.findall(r"""[\s"'=:(](/[\w.-]+/[\w./-]*)""", f" {text}")}
    # The folder that benchmarks/gpu/sample.py makes, and the temporary file that PyTorch names in a trace.
    allowed = r"/tmp/benchfleet-sample/.*|/tmp/tmp\w+\.json"
    assert paths and not {path for path in paths if not re.fullmatch(allowed, path)}


def test_the_simulated_nights_show_a_slowdown_and_a_sick_host_and_say_what_they_are(sample_site):
    assert [(row["Kind"], row["What"]) for row in sample_site.table("", "attention")] == [
        ("sick host", "sample-simulated-3 is slower, hotter, hungrier"),
        ("worse", "2 cases of sample on the fleet"),
    ]
    assert "were never measured" in sample_site.html("")


def test_the_samples_slowdown_and_sick_host_are_never_the_users(site):
    load_sample(Ingest(site.settings))
    assert "sample" not in site.html("metrics")
    site.load([trial()])
    assert [
        path for path in ("", "history", "compare", "fleet", "metrics") if "sample-" in shown(site, path)
    ] == []
    assert "Every trial is trusted" not in site.html("", suite="sample")
    assert site.table("fleet", "hosts", host="sample-simulated-3")[0]["Health"].startswith("sick")
    assert (site.gauge("host_sick", "host"), site.gauge("open_regressions", "suite")) == ({"a": 0}, {})


def shown(site, path):
    """Without the names that the form suggests, by which the sample can be asked for."""
    return re.sub(r"<datalist.*?</datalist>", "", site.html(path))
