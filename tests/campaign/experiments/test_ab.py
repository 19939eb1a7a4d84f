import random

import pytest
from markdown_it import MarkdownIt

from benchfleet.campaign.experiments.ab import COMPARISON_ROWS
from benchfleet.campaign.rebuild import stored_campaign
from benchfleet.errors import BadInput
from benchfleet.results.filters import Filter
from benchfleet.results.messages import ab_comment
from benchfleet.results.results import Results
from benchfleet.results.views.nights import last_night
from benchfleet.schema.measurement import Finding
from benchfleet.store.warehouse.load import load, load_outcome
from benchfleet.suite.experiment import as_form
from benchfleet.web.source import Source, Visitor
from tests.campaign.experiments.lab import CRASH
from tests.store.warehouse.trials import migrated, settings  # noqa: F401

JOB = {"name": "train", "command": ["train", "{flag}"]}
VARY = as_form(vary="flag=old,new") | {"seed": 1}
BUSY = Finding(code="busy_host", verdict="suspect", evidence="other_cpu_pct is 80", remedy="")


@pytest.fixture
def lab(lab):
    lab.write(variables={"flag": "old", "unread": 1}, jobs=[JOB])
    return lab


def is_new(trial):
    return trial.case.parameters["flag"] == "new"


def taking(new_s, noise=0.003):
    def job(trial):
        return {
            "duration_s": (new_s if is_new(trial) else 100) * random.Random(trial.position).gauss(1, noise)
        }

    return job


@pytest.mark.parametrize(
    ("new_s", "outcome", "of_row"),
    [(110, "worse", "worse"), (100, "passed", "no clear difference"), (90, "passed", "better")],
)
def test_it_stops_as_soon_as_it_can_tell(lab, new_s, outcome, of_row):
    lab.job = taking(new_s)
    answer = lab.run(VARY)
    [row] = answer.rows
    assert (answer.outcome, answer.trials, row["outcome"], row["trials"]) == (outcome, 10, of_row, 5)
    assert row["ratio_low"] < new_s / 100 < row["ratio_high"]
    assert (row["baseline"], row["value"], row["metric"]) == ("old", "new", "duration_s")


def test_a_spent_budget_does_not_pass_and_a_larger_one_goes_on_from_there(lab):
    lab.job = taking(101.7, noise=0.001)
    answer = lab.run(VARY | as_form(max_trials=11))
    assert (answer.outcome, answer.trials, answer.is_success) == ("undecided", 10, False)
    first = {trial.id for trial in lab.added}
    answer = lab.run({"resume": answer.campaign_id} | as_form(max_trials=400))
    assert (answer.outcome, answer.trials) == ("passed", 10 + len(lab.added))
    assert first.isdisjoint(trial.id for trial in lab.added)


def test_an_interrupted_run_has_no_answer_until_it_is_resumed(lab):
    lab.job = taking(100)
    answer = lab.run(VARY, stop_after=5)
    assert answer.outcome == "undecided" and "ended early" in answer.summary
    assert (lab.run({"resume": answer.campaign_id}).outcome, len(lab.added)) == ("passed", 5)


def test_pairs_run_in_random_order_on_one_lane_after_each_side_has_warmed_up(lab):
    (lab.settings.include / "fleet.yaml").write_text(
        "hosts: {a: {drained: fans}, pool: {slurm: {partition: gpu}, max_parallel: 4}}"
    )
    lab.write(variables={"flag": "old"}, jobs=[JOB], warmup_trials=1, hosts=["a", "pool"], each_node=True)
    lab.job = lambda trial: {"duration_s": 1 if trial.repetition == 0 else 102 if is_new(trial) else 100}
    assert lab.run(VARY).rows[0]["mean"] == 102
    assert {trial.lane for trial in lab.added} == {"pool"}
    assert [trial.set_aside for trial in lab.added] == ["warmup"] * 2 + ["ab"] * 58
    pairs = list(zip(lab.added[::2], lab.added[1::2], strict=True))
    assert all(is_new(first) != is_new(second) for first, second in pairs)
    assert 8 <= sum(is_new(first) for first, _ in pairs) <= 22


def test_throughput_is_judged_where_the_baseline_reports_it_and_less_is_worse(lab):
    lab.job = lambda trial: {"throughput": 90 if is_new(trial) else 100, "throughput_unit": "images/s"}
    assert lab.run(VARY).outcome == "worse"
    assert lab.run(VARY | as_form(fail_above_pct=" 15", max_trials="20 ", good="")).outcome == "passed"
    assert lab.run(VARY | as_form(metric="duration_s")).outcome == "passed"


def test_a_jobs_own_metric_is_judged_in_its_declared_direction(lab):
    lab.write(variables={"flag": "old"}, jobs=[JOB], metrics={"score": {"better": "higher"}, "p99": {}})
    lab.job = lambda trial: {"metrics": {"score": 90 if is_new(trial) else 100}}
    assert lab.run(VARY | as_form(metric="score")).outcome == "worse"
    with pytest.raises(BadInput, match="which way is better"):
        lab.plan(VARY | as_form(metric="p99"))


@pytest.mark.parametrize(
    ("old", "new", "outcome", "trials", "reason"),
    [
        ({}, CRASH, "crashes", 4, "exited with 1"),
        (CRASH, {}, "undecided", 4, "baseline doesn't run"),
        ({"throughput": 5}, {}, "undecided", 10, "no throughput"),
        ({"throughput": 5, "throughput_unit": "a/s"}, {"throughput": 5}, "undecided", 10, "a/s"),
        ({"nodes": "n1"}, {"nodes": "n2"}, "undecided", 10, "different nodes"),
        ({"gpu_uuids": "g1"}, {"gpu_uuids": "g1,g2"}, "passed", 10, "not worse"),
    ],
)
def test_sides_that_cannot_be_compared_never_pass(lab, old, new, outcome, trials, reason):
    lab.job = lambda trial: new if is_new(trial) else old
    answer = lab.run(VARY)
    assert (answer.outcome, answer.trials) == (outcome, trials)
    assert reason in answer.summary


def test_pairs_that_the_expectations_distrust_are_replaced(lab):
    lab.job = taking(100)
    lab.judge = lambda measurement: [BUSY] * (measurement.repetition <= 2)
    answer = lab.run(VARY)
    assert (answer.outcome, answer.trials, answer.rows[0]["trials_left_out"]) == ("passed", 14, 4)


def test_every_case_that_reads_the_variable_must_pass(lab):
    jobs = [JOB | {"matrix": {"size": [1, 2]}}, {"name": "other", "command": ["true"]}]
    lab.write(variables={"flag": "old"}, jobs=jobs)
    lab.job = lambda trial: taking(110 if trial.case.parameters["size"] == 2 else 100)(trial)
    answer = lab.run(VARY)
    assert answer.outcome == "worse"
    assert [(row["parameters"], row["outcome"]) for row in answer.rows] == [
        ('{"size": 1}', "no clear difference"),
        ('{"size": 2}', "worse"),
    ]
    assert lab.run(VARY | as_form(where=["size=1"])).outcome == "passed"


def test_a_list_variable_is_paired_unless_its_values_give_other_cases(lab):
    job = {"name": "train", "command": ["train", "{fw}"], "matrix": {"fw": "{frameworks}", "size": [1, 2]}}
    lab.write(variables={"frameworks": ["torch", "jax"]}, jobs=[job])
    pairs = lab.plan(as_form(vary="frameworks=torch,jax")).sides_of_cases
    assert [[case.parameters for case in pair] for pair in pairs] == [
        [{"fw": fw, "size": size} for fw in ("torch", "jax")] for size in (1, 2)
    ]
    lab.write(variables={"frameworks": ["torch"]}, jobs=[job | {"exclude": [{"fw": "jax", "size": 2}]}])
    with pytest.raises(BadInput, match="can't be paired"):
        lab.plan(as_form(vary="frameworks=torch,jax"))


def test_spaces_around_names_and_values_are_not_part_of_them(lab):
    experiment = lab.plan(
        as_form(vary=" flag = fast, slow ", metric="duration_s ", where=["flag = fast"])
    ).experiment
    assert [side.variables for side in experiment.sides] == [{"flag": "fast"}, {"flag": "slow"}]


def test_a_value_can_be_set_against_itself(lab):
    lab.job = taking(100)
    assert lab.run(as_form(vary="flag=old,old") | {"seed": 1}).outcome == "passed"


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"vary": "flag=a"}, "exactly two values"),
        ({"vary": "flg=a,b"}, "unknown variable 'flg'"),
        ({"vary": "unread=1,2"}, "none of the jobs that run reads unread"),
        ({"vary": "unread=1,x"}, "not a whole number"),
        ({"vary": "flag=a,https://me:secret@example.com/r"}, "login"),
        ({"vary": "flag=a,b", "metric": "speed"}, "'speed'"),
        ({"vary": "flag=a,b", "fail_above_pct": -1}, "fail_above_pct"),
        ({"vary": "flag=a,b", "max_trials": 4}, "max_trials"),
        ({"vary": "flag=a,b", "where": ["size=3"]}, "size=3"),
        ({"vary": "flag=a,b", "good": "v1"}, "not for both"),
        ({"metric": "duration_s"}, "needs `vary`"),
        ({"pins": "anything"}, "unknown key"),
    ],
)
def test_a_bad_request_is_refused_before_anything_runs(lab, asked, message):
    with pytest.raises(BadInput, match=message):
        lab.plan(as_form(**asked))


def test_the_answer_is_rebuilt_from_the_store_and_its_trials_join_no_history(lab, settings):  # noqa: F811
    lab.job = taking(110)
    answer, warehouse = lab.run(VARY), migrated(settings)
    batch = stored_campaign(answer.campaign_id, lab.store, warehouse, [])
    load(warehouse, (trial.model_copy(update={"verdict": "trusted"}) for trial in batch.trials))
    for _ in range(2):
        load_outcome(warehouse, batch.close(batch.trials))
    sql = Results.of(warehouse, lab.store).sql
    joined = "experiments e JOIN ab_results a USING (campaign_id) JOIN campaigns USING (campaign_id)"
    assert sql(f"SELECT experiment, e.outcome, ratio FROM {joined}").to_numpy().tolist() == [
        ["ab", "worse", answer.rows[0]["ratio"]]
    ]
    counts = [len(sql(f"SELECT * FROM {view}")) for view in ("results", "trusted_results", "case_summary")]
    assert counts == [10, 0, 0]
    source = Source(Results.of(warehouse, lab.store), lab.settings, Visitor())
    assert last_night(source, Filter()) is None


def test_names_stay_text_in_the_comment(lab):
    name = "a|b `c` <img src=x> [x](y)"
    lab.write(variables={"flag": "old"}, jobs=[JOB | {"name": name}])
    lab.job = lambda trial: {"duration_s": 100 if trial.case.parameters["flag"] == "old" else 110}
    answer = lab.run(as_form(vary="flag=old,`**@team**"))
    page = MarkdownIt("js-default").render(ab_comment(answer, COMPARISON_ROWS.validate_python(answer.rows)))
    assert "<td><code>a|b `c` &lt;img src=x&gt; [x](y)</code></td>" in page
    assert "<code>`**@team**</code>" in page
    assert ">+10.0%</td>" in page and "<strong>worse</strong>" in page


def test_sides_that_report_different_units_are_judged_in_one_that_both_have(lab):
    printed = {"throughput": 1000, "throughput_unit": "tokens/s"}
    probed = {"throughput": 9, "throughput_unit": "samples/s", "tokens_per_s": 900}
    lab.job = lambda trial: probed if is_new(trial) else printed
    answer = lab.run(VARY)
    [row] = answer.rows
    assert (answer.outcome, row["unit"], row["ratio"]) == ("worse", "tokens/s", pytest.approx(0.9))
    assert "in tokens/s" in answer.summary


GROWTH = "memory_growth_bytes_per_step"


@pytest.mark.parametrize(
    ("metric", "old", "new", "noise", "outcome", "of_row"),
    [
        ("recompilations", 0, 3, 0, "worse", "worse"),
        ("recompilations", 0, 0, 0, "passed", "no clear difference"),
        ("recompilations", 3, 3, 0, "passed", "no clear difference"),
        ("recompilations", 3, 0, 0, "passed", "better"),
        (GROWTH, 0, 0, 500, "passed", "no clear difference"),
        (GROWTH, 10, 20, 1, "passed", "no clear difference"),
        (GROWTH, 0, 1e6, 500, "worse", "worse"),
        (GROWTH, 1e6, -100, 500, "passed", "better"),
        ("compile_s", 30, 40, 0.1, "worse", "worse"),
        ("compile_s", 30, 30, 0.1, "passed", "no clear difference"),
        ("paused_pct", 0, 10, 0, "worse", "worse"),
        ("gpu_allocated_peak_bytes", 2e9, 3e9, 0, "worse", "worse"),
        ("cost_per_step_usd", 2e-6, 1e-6, 0, "passed", "better"),
        ("loss", -2, -1.9, 0.001, "worse", "worse"),
        ("loss", -2, -1.99, 0.001, "passed", "no clear difference"),
    ],
)
def test_a_metric_is_judged_at_and_around_zero(lab, metric, old, new, noise, outcome, of_row):
    lab.job = lambda trial: {
        metric: random.Random(trial.position).gauss(new if is_new(trial) else old, noise)
    }
    answer = lab.run(VARY | as_form(metric=metric))
    assert (answer.outcome, answer.rows[0]["outcome"], answer.trials) == (outcome, of_row, 10)


def test_an_answer_from_zero_is_a_difference_in_its_rows_words_and_comment(lab):
    lab.job = lambda trial: {"recompilations": 3.0 * is_new(trial)}
    answer = lab.run(VARY | as_form(metric="recompilations"))
    [row] = COMPARISON_ROWS.validate_python(answer.rows)
    assert (row.ratio, row.difference) == (None, 3)
    assert row.difference_low < 3 < row.difference_high
    assert "recompilations is +3 from 0 (" in answer.summary
    assert "| +3 | +2.9" in ab_comment(answer, [row])
