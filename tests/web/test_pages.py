import re
from dataclasses import replace
from datetime import timedelta

import pytest
from scipy import stats

from benchfleet.results.views.trials import Limits
from benchfleet.store.warehouse.query import run_sql
from benchfleet.web.pages.comparison import comparison_page
from benchfleet.web.report import report_html
from benchfleet.web.source import Query, Source
from tests.servers.process import free_port
from tests.store.warehouse.trials import FIRST_NIGHT, history, trial
from tests.web.nights import campaign, found
from tests.web.site import HOSTILE, Site, figures_in

CASE = trial().case_id


def fleet_where_a_slows():
    gpu = {"gpu_name": "H100"}
    return [
        *history([100] * 10, driver_version="550", **gpu),
        *history([120] * 5, first_night=10, driver_version="570", **gpu),
        *(row for host in "bcd" for row in history([100] * 15, host, **gpu)),
    ]


def test_last_night_puts_the_worst_first(each_site):
    each_site.load(
        [
            *fleet_where_a_slows(),
            trial(14, 4, "b", **found("gpu_throttled", "suspect")),
            trial(14, 1, "down", started_at=None, status="cancelled", **found("cancelled", "rejected")),
            trial(13, 4, "b", status="failed", **found("failed", "rejected")),
        ]
    )
    campaign(each_site, 13)
    campaign(each_site, 14, problem="Too few trials are usable.")

    rows = each_site.table("", "attention")
    assert [row["Kind"] for row in rows] == ["failed", "sick host", "rejected", "suspect"]
    assert [rows[1]["What"], rows[2]["What"]] == ["a is slower", "cancelled: 1 trial of resnet on down"]
    assert "driver_version: 550 -> 570" in rows[1]["Notes"]
    assert [row["Kind"] for row in each_site.table("", "attention", host="b")] == ["failed", "suspect"]
    assert "failed: 1 trial" in each_site.html("", until="2025-03-14")
    assert "Nothing has run for" in each_site.html("")


def test_a_campaign_that_failed_before_any_trial_is_last_night(site):
    site.load(history([100]))
    campaign(site, 1, problem="The suite is broken.")
    assert "The suite is broken." in site.html("")
    assert "Every trial is trusted" not in site.html("")


def test_a_mean_has_only_the_trusted_trials_of_a_stable_night(each_site):
    values = [100, 101, 105]
    each_site.load(
        [
            *(trial(0, n, duration_s=value) for n, value in enumerate(values)),
            trial(0, 4, duration_s=500, verdict="suspect"),
            trial(0, 5, duration_s=1, verdict="rejected"),
            *(trial(1, n, duration_s=value) for n, value in enumerate([400, 400, 400, 30, 30, 30])),
            trial(2, verdict="suspect"),
        ]
    )
    suspect, unstable, stable = each_site.table("history", "nights", case=CASE)
    assert (stable["Duration (s)"], stable["Suspect"], stable["Rejected"]) == ("102.0", "1", "1")
    assert unstable["Duration (s)"] == suspect["Duration (s)"] == ""
    assert "drift or split" in unstable["Notes"]
    means = each_site.figures("history", case=CASE)[0]["data"][0]
    assert means["y"] == [102, None, None]
    assert means["error_y"]["array"][0] == pytest.approx(stats.t.ppf(0.975, 2) * stats.sem(values))


def test_a_history_marks_a_change_and_what_changed(site):
    site.load(fleet_where_a_slows())
    (change,) = site.table("history", "changes", case=CASE)
    assert float(change["Change (%)"]) == pytest.approx(20, abs=0.5)
    assert change["From (UTC)"].startswith("2025-03-11")
    layout = site.figures("history", case=CASE)[0]["layout"]
    assert "driver_version: 550 -&gt; 570" in layout["annotations"][0]["text"]
    assert layout["yaxis"]["title"]["text"] == "Duration (s)"


def test_throughputs_in_two_units_never_share_a_chart_or_a_mean(site):
    site.load(
        [
            trial(0, 1, throughput=10, throughput_unit="steps/s"),
            trial(1, 1, throughput=900, throughput_unit="images/s"),
            trial(2, 1, throughput=900, throughput_unit="images/s"),
            trial(2, 2, throughput=10, throughput_unit="steps/s"),
        ]
    )
    figures = site.figures("history", case=CASE, metric="throughput")
    means = {figure["layout"]["yaxis"]["title"]["text"]: figure["data"][0]["y"] for figure in figures}
    assert means == {"Throughput (steps/s)": [10], "Throughput (images/s)": [900, None]}


@pytest.mark.parametrize(("source", "trials_by_night"), [("benchfleet", [6]), ("csv", [3, 1, 2])])
def test_pages_and_sql_have_the_same_nights(site, source, trials_by_night):
    # The first three straddle both midnight and noon.
    starts = [FIRST_NIGHT + timedelta(hours=hours) for hours in (20, 23, 36, 45, 70, 71)]
    site.load([trial(0, n, started_at=at, source=source, duration_s=100 + n) for n, at in enumerate(starts)])
    _, in_sql = run_sql(
        site.warehouse, "SELECT trials, duration_mean_s FROM case_summary ORDER BY started_at"
    )
    on_page = [
        (int(row["Trusted"]), float(row["Duration (s)"]))
        for row in site.table("history", "nights", case=CASE)
    ]
    assert on_page[::-1] == in_sql
    assert [count for count, _ in in_sql] == trials_by_night


def test_a_history_spans_its_timeouts_and_has_a_line_for_each_tuning(site):
    def nights(first, limit_s, tuning):
        fields = {"parameters": {"limit": limit_s}, "timeout_variables": '["limit"]', "tuning": tuning}
        return history([100] * 2, first_night=first, **fields)

    site.load(trials := nights(0, 60, "{}") + nights(2, 90, "{}") + nights(4, 90, '{"turbo": false}'))
    hosts = [row["Host"] for row in site.table("history", "nights", case=trials[-1].case_id)]
    assert hosts == ["a (turbo=False)"] * 2 + ["a (not tuned)"] * 4
    assert [row["Trials"] for row in site.table("history", "cases")] == ["12", "6"]


def test_failures_and_throttling_are_on_every_page(site):
    site.load(history([100] * 10) + history([100] * 10, job="hot"))
    site.load(history([1], first_night=10, status="failed", **found("failed", "rejected")))
    site.load(history([130], first_night=10, job="hot", gpu_throttled_s=9, **found("throttled", "suspect")))
    assert "Failed trials +100.0 points from 2025-03-11, provisional" in site.html("")
    assert site.table("history", "changes", case=CASE)[0]["Metric"] == "Failed trials (%)"
    assert site.table("fleet", "hosts")[0]["Health"] == "sick: throttling"
    rows = site.table("compare", "comparison", by="campaign", job="resnet", since="2025-03-10")
    assert [(row["Metric"], row["Outcome"]) for row in rows][-1] == ("Failed trials (%)", "worse")


def test_null_is_not_measured_with_its_reason(site):
    site.load([one := trial(unmeasured={"gpu_energy_j": "This host has no GPU."})])
    for path, query in (
        ("", {}),
        ("history", {"case": CASE}),
        ("trial", {"id": one.trial_id}),
        ("compare", {}),
    ):
        html = site.html(path, **query)
        assert "not measured" in html and "This host has no GPU." in html, path
    assert site.table("", "cases")[0]["GPU energy (J)"] == ""


def two_frameworks(job="resnet", host="a"):
    return [
        row
        for name, duration_s in (("jax", 80), ("pytorch", 100))
        for row in history(
            [duration_s] * 2, host, job=job, parameters={"framework": name}, gpu_energy_j=9, cost_usd=1
        )
    ]


def test_a_comparison_has_ratios_and_speed_against_energy_and_cost(each_site):
    each_site.load(
        [*two_frameworks(), trial(0, 9, parameters={"framework": "jax"}, verdict="suspect", gpu_energy_j=1)]
    )
    row = each_site.table("compare", "comparison")[0]
    assert (row["Value"], row["Baseline"], row["Outcome"]) == ("jax", "pytorch", "better")
    assert float(row["Ratio"]) == pytest.approx(0.8, abs=0.005)
    assert each_site.table("compare", "comparison", by="framework", baseline="jax")[0]["Outcome"] == "worse"
    assert re.search(
        r"took (99|100)\S* s, and then (79|80)", each_site.html(each_site.link("Why", "compare"))
    )
    _, energy, cost = each_site.figures("compare")
    assert [figure["layout"]["yaxis"]["title"]["text"] for figure in (energy, cost)] == [
        "GPU energy (J)",
        "Cost (USD)",
    ]
    assert sum(len(trace["y"]) for trace in energy["data"]) == 12


def test_a_comparison_that_is_too_large_is_narrowed_and_says_so(site):
    site.load([row for job in ("bert", "resnet") for host in "ab" for row in two_frameworks(job, host)])
    notice, *_, table = comparison_page(Source.of(site.settings), Query(), Limits(trials=20)).blocks
    assert {(row.trials, row.baseline_trials) for row in table.items} == {(6, 6)}
    (job, host), *others = {(row.job, row.host) for row in table.items}
    assert not others and f"only job {job}, host {host}" in notice.text


@pytest.mark.parametrize("baseline", [None, "jax"])
def test_a_comparison_is_narrowed_to_trials_that_have_both_sides(each_site, baseline):
    later = {"parameters": {"framework": "pytorch"}, "first_night": 2, "gpu_energy_j": 9, "cost_usd": 1}
    each_site.load(
        [*two_frameworks(), *history([100] * 9, job="bert", **later), *history([100] * 7, **later)]
    )
    query = Query((("by", "framework"), ("baseline", baseline or "")))
    notice, *_, table = comparison_page(Source.of(each_site.settings), query, Limits(trials=12)).blocks
    assert "only job resnet, host a, the newest 6 trials of each framework" in notice.text
    assert (table.items[0].job, table.items[0].outcome) == ("resnet", "worse" if baseline else "better")


def test_unrelated_jobs_are_not_listed_as_pairs(site):
    alone = {job: {"framework": name} for job, name in (("bert", "jax"), ("gpt", "pytorch"), ("ssd", "tf"))}
    site.load([row for job in alone for row in history([100], job=job, parameters=alone[job])])
    assert {row["Outcome"] for row in site.table("compare", "comparison", by="framework")} == {
        "not comparable"
    }
    site.load(two_frameworks())
    for html in (site.html("compare"), report_html(Source.of(site.settings), Query())[0]):
        assert "not comparable" not in html and "has another framework: bert, gpt, ssd." in html


def test_the_fleet_has_sick_down_drained_and_new_hosts(each_site):
    (each_site.settings.include / "fleet.yaml").write_text(
        "hosts: {a: {}, b: {drained: New fans}, c: {}, new: {}}"
    )
    not_run = trial(
        15, 1, "c", started_at=None, status="cancelled", status_reason="It is down.", verdict="rejected"
    )
    each_site.load([*fleet_where_a_slows(), not_run])
    campaign(each_site, 15)
    assert [(row["Host"], row["Health"], row["State"]) for row in each_site.table("fleet", "hosts")] == [
        ("a", "sick: slower", "in use"),
        ("c", "no sign of sickness", "1 trial not run"),
        ("b", "no sign of sickness", "drained"),
        ("d", "no sign of sickness", "not in fleet.yaml"),
        ("new", "unknown", "in use"),
    ]


@pytest.mark.parametrize("where", ["framework=jax", "driver=570"])
def test_the_list_of_cases_follows_the_filters(each_site, where):
    each_site.load(
        [*history([1], parameters={"framework": "jax"}, driver_version="570"), *history([1], job="bert")]
    )
    rows = each_site.table("history", "cases", where=where)
    assert [(row["Case"], row["Trials"]) for row in rows] == [("nightly/resnet (framework=jax)", "3")]


def test_imported_trials_need_no_date_host_status_or_raw_files(each_site):
    bare = {"started_at": None, "status": None, "source": "csv", "suite": None, "host": None}
    each_site.load(trials := [trial(0, n, **bare) for n in (1, 2, 3)])
    assert "No trial with a date" in each_site.html("")
    assert each_site.table("history", "nights", case=trials[0].case_id)[0]["Duration (s)"] == "100.0"
    assert each_site.table("history", "cases")[0]["Trials"] == "3"
    assert each_site.table("compare", "comparison")[0]["Outcome"] == "not enough data"
    assert "name no host" in each_site.html("fleet")
    assert "no raw files" in each_site.html("trial", id=trials[0].trial_id)


def test_last_night_of_a_long_import_is_its_last_day(each_site):
    each_site.load(history([100, 100, 200], campaign_id="import", source="csv"))
    (row,) = each_site.table("", "cases")
    assert (row["Trusted"], round(float(row["Duration (s)"]), -1)) == ("3", 200)


def test_names_stay_text_in_pages_charts_and_csv(site):
    names = {"job": HOSTILE, "suite": None, "throughput_unit": HOSTILE, "note": HOSTILE, "throughput": 5}
    site.load(
        trials := [row for host in (HOSTILE, "b") for row in history([9, 9], host, gpu_energy_j=5, **names)]
    )
    pages = {
        "": {},
        "history": {"case": trials[0].case_id},
        "compare": {},
        "fleet": {},
        "trial": {"id": trials[0].trial_id},
    }
    for path, query in pages.items():
        html = site.html(path, **query)
        assert "&lt;img" in html and "<img" not in html, path
        assert "<a " not in str(figures_in(html))
    assert site.table("", "cases", job=HOSTILE)[0]["Case"] == f"'{HOSTILE}"


@pytest.mark.parametrize(
    ("url", "status", "words"),
    [
        ("/?since=soon", 400, "give a date"),
        ("/?jobs=resnet&utm_source=mail", 200, "Ignored: jobs, utm_source"),
        ("/?job=resent", 400, "No trial has job"),
        ("/compare?by=colour", 400, "is not a field"),
        (f"/history?case={CASE}&metric=colour", 400, "is not a metric"),
        ("/fleet?csv=colour", 400, "no table"),
        ("/trial?id=%00", 400, "null character"),
        ("/trial?id=gone", 404, "has no trial"),
        ("/compare?since=2030-01-01", 200, "No trial matches"),
    ],
)
def test_bad_input_is_explained(site, url, status, words):
    site.load([trial()])
    response = site.client.get(url)
    assert (response.status_code, words in response.text) == (status, True)


@pytest.mark.parametrize("path", ["", "history", "compare", "fleet", "trial", "experiments"])
def test_an_empty_warehouse_says_what_to_do(site, path):
    assert "benchfleet sample" in site.html(path)


def test_a_warehouse_that_is_down_or_not_migrated_says_what_to_do(site, postgres):
    down = f"postgresql://user:secret@127.0.0.1:{free_port()}/none"
    for url, words in ((down, "Check that it is running"), (postgres.new_database(), "benchfleet migrate")):
        response = Site(replace(site.settings, warehouse_url=url)).client.get("/")
        assert response.status_code == 503 and words in response.text
        assert "secret" not in response.text and postgres.password not in response.text


def test_a_typo_in_a_filter_keeps_the_other_choices(site):
    site.load(two_frameworks())
    query = {"by": "framework", "baseline": "jax", "host": "a", "job": "resent"}
    html = site.client.get("/compare", params=query).text
    assert all(f'name="{name}" value="{value}"' in html for name, value in query.items())


def test_a_campaign_without_trials_is_told_from_one_that_does_not_exist(site):
    site.load([trial()])
    campaign(site, 1, problem="The suite is broken.")
    assert "has loaded no trial. The suite is broken." in site.client.get("/compare?campaign=nightly-1").text
    assert "No trial has campaign_id" in site.client.get("/compare?campaign=nightly-2").text


def test_groups_of_one_case_are_named_by_what_differs_and_the_csv_has_intervals(site):
    site.load(
        [
            row
            for night, driver in enumerate(("550", "570"))
            for name in ("jax", "pytorch")
            for row in history(
                [100], first_night=night, parameters={"framework": name}, driver_version=driver
            )
        ]
    )
    rows = site.table("compare", "comparison", by="framework")
    assert [row["Case"] for row in rows] == [f"nightly/resnet on a, driver_version {d}" for d in (550, 570)]
    assert all(float(r["Ratio, 95% low"]) < float(r["Ratio"]) < float(r["Ratio, 95% high"]) for r in rows)


def test_a_comparison_draws_both_sides_in_the_unit_that_they_share(site):
    printed = {"throughput": 1000, "throughput_unit": "tokens/s", "gpu_energy_per_sample_j": 0.05}
    probed = {"throughput": 5, "throughput_unit": "samples/s", "gpu_energy_per_sample_j": 10}
    probed |= {"tokens_per_s": 500, "stopped_when_measured": True}
    for job, columns, price in (("printed", printed, 1), ("probed", probed, 2)):
        site.load(history([100], job=job, gpu_energy_per_token_j=price, cost_per_step_usd=price, **columns))
    row = site.table("compare", "comparison", by="job")[0]
    assert (row["Metric"], row["Ratio"]) == ("Throughput (tokens/s)", "2.0")
    _, energy, cost = site.figures("compare", by="job")
    for figure, label in ((energy, "GPU energy per token (J)"), (cost, "Cost per step (USD)")):
        axes = [figure["layout"][axis]["title"]["text"] for axis in ("xaxis", "yaxis")]
        assert axes == ["Throughput (tokens/s)", label]
        assert [(side["x"][0], side["y"][0]) for side in figure["data"][:2]] == [(1000, 1), (500, 2)]


def test_stopped_trials_with_no_throughput_are_drawn_by_their_steps(site):
    for job, time_s in (("fast", 0.1), ("slow", 0.2)):
        figures = {"step_time_p50_s": time_s, "gpu_energy_per_step_j": 300 * time_s, "gpu_energy_j": 1}
        site.load(history([20], job=job, stopped_when_measured=True, **figures))
    energy = site.figures("compare", by="job")[1]
    assert [(side["x"][0], side["y"][0]) for side in energy["data"][:2]] == [(0.1, 30), (0.2, 60)]


@pytest.mark.parametrize(
    ("metric", "before", "after"), [("recompilations", 0, 3), ("memory_growth_bytes_per_step", -40, 1e6)]
)
def test_a_metric_at_or_below_zero_is_charted_and_compared_by_its_difference(site, metric, before, after):
    site.load(history([100], **{metric: before}) + history([100], first_night=1, **{metric: after}))
    assert site.figures("history", case=CASE, metric=metric)[0]["data"][0]["y"] == [before, after]
    [row] = site.table("compare", "comparison", by="campaign", metric=metric)
    assert (row["Outcome"], row["Ratio"], float(row["Difference"])) == ("worse", "", after - before)
