"""The tables that a suite declares."""

import random
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import pytest
from pytest import approx

from benchfleet.campaign.storage import write_campaign
from benchfleet.errors import BadInput
from benchfleet.results.decisions import exclude
from benchfleet.results.results import Results
from benchfleet.results.views import tables as table_views
from benchfleet.store.warehouse.load import load
from benchfleet.suite.campaign import Campaign, CampaignRequest
from benchfleet.suite.files import read_suite
from benchfleet.suite.fleet import Fleet
from benchfleet.web.report import report_html
from benchfleet.web.source import Query, Source
from tests.store.warehouse.trials import FIRST_NIGHT, history, trial
from tests.studies.studies import STUDIES, cases
from tests.studies.test_manual import blocks
from tests.web.site import HOSTILE, opening_tables

BY_FRAMEWORK = "columns: [framework], metrics: [duration_s], baseline: [framework=pytorch]"


def declare(site, table, path="suites/mine.yaml"):
    (path := site.settings.include / path).parent.mkdir(exist_ok=True)
    jobs = "jobs: [{name: resnet, command: [x]}, {name: bert, command: [x]}]"
    path.write_text(f"name: nightly\n{jobs}\ntables: [{{title: Mine, {table}}}]")
    return path


def nights(durations_s, framework, **fields):
    parameters = {"framework": framework} | fields.pop("parameters", {})
    return history(durations_s, parameters=parameters, **fields)


def only_table(site, *baseline, **filters):
    [table] = opening_tables(site.settings, "nightly", *baseline, **filters).values()
    return table


def html_of(site, *baseline):
    with patch.multiple("benchfleet.web.report", _MOST_TRIALS=0, _MOST_COMPARISONS=0, _HISTORIES_BYTES=0):
        html, _ = report_html(Source.of(site.settings), Query((("suite", "nightly"),)), (), baseline)
    return html.partition("<main>")[2].partition("</section>")[0]


def measured(name, night=0, figures=lambda case: {}, repetitions=3, **variables):
    """A campaign of a shipped suite, with the labels that its trials would really have."""
    noise = random.Random(night)
    return [
        case.unmeasured(
            "succeeded",
            None,
            trial_id=f"{case.id}-{night}-{repetition}",
            campaign_id=f"{name}-{night}",
            host="a",
            repetition=repetition,
            started_at=FIRST_NIGHT + timedelta(days=night, minutes=repetition),
        ).model_copy(
            update={"verdict": "trusted", "gpu_name": "H100", "gpu_count": 1, "throughput_unit": "samples/s"}
            | {"duration_s": noise.gauss(100 + night, 0.01), "throughput": noise.gauss(100 + night, 0.01)}
            | figures(case)
        )
        for case in cases(name, **variables)
        for repetition in range(1, repetitions + 1)
    ]


def test_a_table_has_the_newest_campaign_and_the_figures_of_compare(each_site):
    declare(each_site, f"{BY_FRAMEWORK}, show: [mean, ratio, p_value, p_adjusted, a12, outcome]")
    sides = {"pytorch": [100, 100], "jax": [50, 80]}
    each_site.load([row for name, levels in sides.items() for row in nights(levels, name, repetitions=6)])
    _, [row] = only_table(each_site)
    results = Results.of(each_site.warehouse, each_site.store)
    [compared] = results.compare("framework", campaign="latest", metric="duration_s").itertuples()
    assert (row["jax"], row["pytorch"]) == approx((compared.mean, compared.baseline_mean))
    shown = [row[f"jax: {name}"] for name in ("ratio", "ratio, 95% low", "p", "adjusted p", "A12")]
    assert shown == approx([compared.ratio, compared.ratio_low, compared.p_value, compared.p_adjusted, 0])
    assert (row["jax: ratio"], row["jax: outcome"]) == (approx(0.8, rel=0.01), "better")
    assert only_table(each_site, campaign="nightly-0")[1][0]["jax"] == approx(50, rel=0.01)


def test_an_excluded_campaign_gives_way_to_the_one_before(site):
    declare(site, "metrics: [duration_s]")
    site.load(history([100, 200]))
    exclude(site.warehouse, site.store, "campaign_id", ["nightly-1"], "A fan broke.")
    _, [row] = only_table(site)
    assert row["Duration (s)"] == approx(100, rel=0.01) and "A fan broke" in row["Notes"]


def test_sides_of_different_nights_allow_for_the_noise_between_nights(site):
    declare(site, BY_FRAMEWORK)
    site.load([*nights([100], "pytorch", repetitions=6), *nights([102], "jax", first_night=1, repetitions=6)])
    _, [row] = only_table(site)
    assert row["jax: outcome"] == "not enough data" and "different nights" in row["Notes"]


def test_what_differs_gets_a_row_and_what_is_shared_is_named(site):
    declare(site, BY_FRAMEWORK)
    site.load(
        [
            *nights([100], "pytorch", parameters={"steps": 10}, gpu_name="H100"),
            *nights([90], "jax", parameters={"steps": 10}, gpu_name="H100"),
            *nights([20], "jax", parameters={"steps": 2}, gpu_name="H100"),
        ]
    )
    caption, rows = only_table(site)
    assert [(row["steps"], row["jax: ratio"]) for row in rows] == [(2, None), (10, approx(0.9, rel=0.01))]
    assert "no such case" in rows[0]["Notes"] and "job resnet, host a, gpu_name H100" in caption


def test_an_ignored_field_never_puts_two_cases_in_one_cell(site):
    declare(site, f"{BY_FRAMEWORK}, ignore: [size]")
    sides = {("pytorch", 1): 100, ("pytorch", 2): 200, ("jax", 2): 100}
    site.load([row for (name, n), s in sides.items() for row in nights([s], name, parameters={"size": n})])
    _, rows = only_table(site)
    assert [row["pytorch"] for row in rows] == approx([100, 200], rel=0.01)
    assert [row["jax: ratio"] for row in rows] == [None, approx(0.5, rel=0.01)]


def test_a_field_of_the_environment_has_a_newest_campaign_for_each_value(each_site):
    declare(each_site, "columns: [driver], metrics: [duration_s], baseline: [driver]")
    each_site.load(
        [*history([300, 100], driver_version="d9"), *history([300, 110], first_night=2, driver_version="d10")]
    )
    _, [row] = only_table(each_site)
    assert (row["d9"], row["d10: ratio"]) == approx((100, 1.1), rel=0.01)


def test_hosts_with_the_baselines_gpu_are_not_pooled_and_one_is_the_baseline_of_all(site):
    declare(site, "rows: [gpu], metrics: [duration_s], baseline: [gpu=V100]")
    hosts = {"a": ("V100", 100), "b": ("V100", 120), "c": ("H100", 25)}
    site.load([row for host, (gpu, s) in hosts.items() for row in history([s], host, gpu_name=gpu)])
    ratios = {row["host"]: row["Duration (s): ratio"] for row in only_table(site)[1]}
    assert ratios == {"a": "baseline", "b": approx(1.2, rel=0.01), "c": approx(0.25, rel=0.01)}
    assert "gpu_name V100, which none of these has" in only_table(site, host="c")[0]


def test_a_missing_figure_says_why_and_has_no_ratio(site):
    declare(
        site, "rows: [job], columns: [framework], metrics: [throughput, cpu_energy_j], baseline: [framework]"
    )
    rates = {"throughput": 5.0, "throughput_unit": "images/s"}
    site.load(
        [
            *nights([100], "pytorch", **rates),
            *nights([100], "oom", status="out_of_memory", verdict="rejected", **rates),
            *nights([100], "hot", verdict="suspect", **rates),
            *nights([100], "few", repetitions=1, throughput=9.0, throughput_unit="tokens/s"),
            *nights([100], "many", throughput=9.0, throughput_unit="tokens/s"),
            *(trial(0, n, parameters={"framework": "jumpy"}, duration_s=n**3, **rates) for n in (1, 2, 3, 4)),
        ]
    )
    caption, [row] = only_table(site)
    assert [row[name] for name in ("oom", "hot", "jumpy", "few")] == [None, None, None, 9]
    assert [value for name, value in row.items() if name.endswith("ratio")] == [None] * 5
    assert "Left out: CPU energy" in caption and "few: tokens/s, n=1" in row["Notes"]
    html = html_of(site)
    assert all(f">{word}<sup>" in html for word in ("out of memory", "suspect", "unstable"))


def test_a_jobs_own_metric_has_its_unit(site):
    declare(site, "columns: [framework], metrics: [p99], baseline: [framework]")
    declared = {"p99": {"unit": "ms", "better": "lower"}}
    sides = {"jax": 3.0, "pytorch": 4.0}
    site.load(
        [
            r
            for name, ms in sides.items()
            for r in nights([9], name, metrics={"p99": ms}, declared_metrics=declared)
        ]
    )
    caption, [row] = only_table(site)
    assert (caption[:8], row["jax"], row["jax: ratio"]) == ("p99 (ms)", 3, 0.75)


def test_a_score_drops_the_extremes_and_is_never_of_two_cells(each_site):
    declare(each_site, "rows: [host], metrics: [score_minutes, score_gpu_energy_j], baseline: [host=a]")
    runs = [
        trial(0, n, host, converged=True, time_to_target_s=factor * s, gpu_energy_to_target_j=s, gpu_name=gpu)
        for host, factor, gpus in (("a", 1, "AAAAA"), ("b", 2, "AAAAA"), ("pool", 1, "AAABB"))
        for n, (s, gpu) in enumerate(zip((10, 60, 120, 180, 9000), gpus, strict=True))
    ]
    each_site.load(runs)
    names = ("Score (min)", "Score (min): ratio", "GPU energy of the scored runs (J)")
    assert [[row[name] for name in names] for row in only_table(each_site)[1]] == [
        [2, "baseline", 120],
        [4, 2, 120],
        *[[None] * 3] * 2,
    ]


def test_a_score_says_how_many_runs_counted_as_the_slowest(site):
    declare(site, "metrics: [score_minutes]")
    site.load([trial(0, n, converged=n > 1, time_to_target_s=60 * n) for n in range(1, 6)])
    _, [row] = only_table(site)
    assert row["Score (min)"] == 4
    assert "of 5 runs, 1 counted as the slowest" in row["Notes"]


def test_imported_original_and_built_in_trials_have_a_table_each(site):
    built_in = measured("green-ai", 0, models="ncf,resnet50")
    imported = [
        row.model_copy(update={"source": "csv", "trial_id": f"csv-{row.trial_id}"}) for row in built_in
    ]
    for row in imported:
        row.campaign_id, row.started_at, row.duration_s = "csv-1", None, 500
    load(site.warehouse, [*built_in, *imported, *measured("green-ai", 50, program="original")])
    tables = opening_tables(site.settings, "green-ai")
    assert {
        title.partition(": ")[2]: [(round(row["PyTorch"]), round(row["PyTorch: ratio"], 2)) for row in rows]
        for title, (_, rows) in tables.items()
    } == {
        "program original, size full": [(150, 1)] * 6,
        "program builtin, size full": [(100, 1)] * 2,
        "imported from csv": [(500, 1)] * 2,
    }


def test_ignoring_the_job_does_not_ignore_its_parameters(site):
    sides = (("PyTorch", "fp16"), ("TensorFlow", "fp32"))
    load(
        site.warehouse,
        [
            r
            for name, bits in sides
            for r in measured("green-ai", models="ncf", frameworks=name, precisions=bits)
        ],
    )
    [(_, rows)] = opening_tables(site.settings, "green-ai").values()
    assert [row["precision"] for row in rows] == ["fp16", "fp32"] and "PyTorch: ratio" not in rows[0]


@pytest.mark.parametrize("name", STUDIES)
def test_each_program_of_a_study_fills_its_tables(site, name):
    def figures(case):
        return {"converged": True, "time_to_target_s": 60.0} if name == "mlperf-ssd" else {}

    programs = ({}, {"program": "original"}, {"size": "small"})
    trials = [row for night, one in enumerate(programs) for row in measured(name, night, figures, **one)]
    load(site.warehouse, trials)
    tables = list(opening_tables(site.settings, name).values())
    assert len(tables) == 3  # With one card, Lambda has no table of ratios.
    shown = [
        value
        for _, rows in tables
        for row in rows
        for heading, value in row.items()
        if isinstance(value, float) and "95%" not in heading and (99.9 < value < 102.1 or "Score" in heading)
    ]
    metrics = 2 if name == "cat" else 1
    assert len(shown) >= metrics * len({row.case_id for row in trials})


def test_a_suite_outside_the_project_is_found_through_its_campaign(site):
    path = declare(site, "metrics: [duration_s]", "elsewhere/mine.yaml")
    campaign = Campaign.plan(
        read_suite(path), path, Fleet(), CampaignRequest(), "", datetime.now(UTC), "test"
    )
    write_campaign(site.store, campaign)
    site.load(history([100], throughput=5.0))
    declare(site, "metrics: [throughput]", "elsewhere/mine.yaml")
    assert "Throughput (per s)" in only_table(site)[1][0]
    path.unlink()
    assert "Duration (s)" in only_table(site)[1][0]
    assert campaign.cases[0].id == history([100])[0].case_id


def test_a_large_table_is_cut_by_whole_hosts_and_says_so(site, monkeypatch):
    monkeypatch.setattr(table_views, "MOST_CELLS", 4)
    declare(site, BY_FRAMEWORK)
    site.load([row for host in "abc" for name in ("jax", "pytorch") for row in nights([9], name, host=host)])
    _, rows = only_table(site)
    assert [(row["host"], round(row["jax: ratio"])) for row in rows] == [("a", 1), ("b", 1)]
    assert "Filter to see the rest" in rows[0]["Notes"]


def test_names_stay_text_and_mistakes_are_named(site):
    site.load([*nights([100], HOSTILE), *nights([100], "pytorch")])
    with pytest.raises(BadInput, match="--baseline is for"):
        html_of(site, "framework=pytorch")
    declare(site, BY_FRAMEWORK)
    assert "&lt;img" in (html := html_of(site)) and "<img" not in html
    for baseline, words in (("framework=jux", "no trial has framework 'jux'"), ("frame", "not a field")):
        with pytest.raises(BadInput, match=words):
            html_of(site, baseline)
    for table, words in (
        ("rows: [modle], metrics: [loss]", "'modle' is not a field"),
        ("metrics: [s]", "'s'"),
    ):
        declare(site, table)
        with pytest.raises(BadInput, match=rf"nightly: tables\[0\]: {words}"):
            html_of(site)
    declare(site, "rows: [job], columns: [job], metrics: [loss]")
    assert "both rows and columns" in html_of(site)


def test_the_manuals_table_is_as_it_says(site):
    [block] = blocks("pages.md", "yaml")
    declare(site, "").write_text("name: nightly\njobs: [{name: resnet, command: [x]}]\n" + block)
    rates = {"model": "bert", "throughput_unit": "samples/s"}
    sides = {"fp32": 4.0, "bf16": 6.0}
    site.load(
        [
            r
            for name, n in sides.items()
            for r in history([9], parameters={"precision": name}, throughput=n, **rates)
        ]
    )
    _, [row] = only_table(site)
    assert [row[name] for name in ("model", "fp32", "bf16", "bf16: ratio")] == ["bert", 4, 6, 1.5]
