import pandas as pd
import pytest

from benchfleet.results.analysis import analyse
from benchfleet.results.decisions import exclude
from benchfleet.results.filters import AllExcluded, Filter
from benchfleet.results.reading import read_results
from benchfleet.results.results import Results
from benchfleet.settings import SHIPPED
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.load import load
from tests.store.warehouse.trials import FIRST_NIGHT, history, trial

AWKWARD = "it's 100% :name; --\" \\ é=1"


def test_filters_choose_the_same_trials_on_both_databases(warehouse):
    load(
        warehouse,
        [
            trial(0, trial_id="1", parameters={"lr": 0.001, "amp": True, "batch_size": "max"}, batch_size=96),
            trial(1, trial_id="2", host="b", parameters={"lr": 1, AWKWARD[:-2]: "x"}, driver_version="550"),
            trial(2, trial_id="3", host=None, job=AWKWARD, parameters={"host": "b"}, converged=True),
        ],
    )

    def chosen(*assignments, **dates):
        return "".join(
            sorted(read_results(warehouse, Filter.parse(assignments, **dates), ["trial_id"])["trial_id"])
        )

    assert chosen() == "123"
    assert chosen("host=a", "host=b") == "12"
    assert chosen("host=a", "lr=1") == ""
    assert (
        chosen("batch_size=96") == chosen("batch_size=max") == chosen("lr=1e-3") == chosen("amp=true") == "1"
    )
    assert chosen("driver=550") == chosen("lr=1.0") == chosen(f"{AWKWARD[:-2]}=x") == "2"
    assert chosen(f"job={AWKWARD}") == chosen("host=none") == chosen("parameters.host=b") == "3"
    assert chosen("converged=true") == chosen("lr=none") == "3"
    assert chosen("job=%") == chosen(f"batch_size={10**30}") == ""
    assert chosen(since="2025-03-02", until="2025-03-02") == "2"
    assert chosen(since="2025-03-02T04:00+02:00") == "23"
    assert chosen(since="2025-03-02T00:02-02:00") == "3"


def test_a_variable_wins_over_a_later_column_of_its_name(warehouse):
    own = trial(trial_id="own", parameters={"gpu_power_limit_w": 300}, gpu_power_limit_w=700)
    load(warehouse, [own, trial(trial_id="other", gpu_power_limit_w=700)])
    for limit_w, trial_id in ((300, "own"), (700, "other")):
        assert list(read_results(warehouse, Filter.of(gpu_power_limit_w=limit_w))["trial_id"]) == [trial_id]


def test_results_have_the_same_types_on_both_databases(warehouse):
    load(warehouse, [trial(repetition=0), trial(started_at=None, duration_s=None)])
    results = read_results(warehouse, Filter()).sort_values("repetition")
    assert results["started_at"].iloc[0] == FIRST_NIGHT
    assert results[["started_at", "duration_s"]].isna().to_numpy().tolist() == [[False, False], [True, True]]
    assert results.dtypes.equals(read_results(warehouse, Filter({"job": ["other"]})).dtypes)


def test_the_sample_counts_only_when_it_is_alone_or_named(warehouse, settings):
    results, slowed = Results.of(warehouse, Store.of(settings)), [100] * 8 + [120] * 4
    query = (SHIPPED / "include/sql/open_regressions.sql").read_text()

    def suites(**filters):
        return set(results.changes(**filters)["suite"])

    def shipped_querys_suites():
        analyse(warehouse, results.store, None)
        return set(results.sql(query)["suite"])

    load(warehouse, history(slowed, "sample-1", first_night=5, suite="sample", source="sample"))
    assert suites() == shipped_querys_suites() == {"sample"}

    load(warehouse, history(slowed))
    assert suites() == suites(job="resnet") == shipped_querys_suites() == {"nightly"}
    assert results.checked(Filter.of(campaign="latest")).values == {"campaign_id": ["nightly-11"]}
    assert suites(suite="sample") == suites(host="sample-1") == {"sample"}
    assert suites(suite=["sample", "nightly"]) == set(results.trials()["suite"]) == {"sample", "nightly"}

    load(warehouse, history(slowed, suite="sample", job="mine", first_night=40))
    assert sorted(results.changes()["job"]) == ["mine", "resnet"]
    assert shipped_querys_suites() == {"sample", "nightly"}


def test_a_question_about_excluded_trials_says_why_they_were(warehouse, settings):
    results = Results.of(warehouse, Store.of(settings))
    load(warehouse, history([100, 100]))
    exclude(warehouse, results.store, "campaign_id", ["nightly-1"], "a power cut")

    with pytest.raises(AllExcluded, match=r"Campaign nightly-1 was excluded on [-0-9]+: a power cut"):
        results.compare("host", campaign="nightly-1")
    assert set(results.trials(campaign="nightly-1")["set_aside"]) == {"excluded"}
    assert results.changes().empty


@pytest.mark.parametrize("note", ["", "NULL", "\\.", 'a,"b"\r\n\nc', "\ufeff100% é", None])
def test_text_and_numbers_are_read_as_they_were_stored(warehouse, note):
    load(warehouse, [trial(note=note, job="100%", duration_s=0.1 + 0.2, converged=False)])
    [alone] = read_results(warehouse, Filter.of(job="100%"), ["note"])["note"]
    assert alone == note or (note is None and pd.isna(alone))
    [row] = read_results(warehouse, Filter(), ["started_at", "duration_s", "converged"]).to_numpy().tolist()
    assert row == [trial().started_at, 0.1 + 0.2, False]
