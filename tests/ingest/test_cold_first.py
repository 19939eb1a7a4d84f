import pytest

from benchfleet.ingest.batch import Batch
from benchfleet.quality.peers import find_cold_firsts
from benchmarks.cold_first import flagged_pct
from tests.store.warehouse.trials import trial

COLD = (36, 13, 16, 15)


def measured(durations_s, **fields):
    return [trial(0, n, duration_s=s, verdict=None, **fields) for n, s in enumerate(durations_s, 1)]


def flagged(trials):
    find_cold_firsts(trials[::-1])
    return [(row.repetition, finding.verdict) for row in trials for finding in row.findings]


@pytest.mark.parametrize(
    ("durations_s", "fields", "found"),
    [
        (COLD, {}, [(1, "suspect")]),
        ((31, 13.6, 14.6), {}, [(1, "suspect")]),
        ((60, 100, 101), {}, [(1, "suspect")]),
        (COLD, {"converged": True, "samples": 500}, [(1, "suspect")]),
        (COLD, {"source": "csv"}, [(1, "trusted")]),
        (COLD, {"source": "green_ai"}, []),
        (COLD, {"converged": True}, []),
        (COLD, {"stopped_when_measured": True}, []),
        ((13, 36, 16, 15), {}, []),
        ((36, 13), {}, []),
        ((125, 100, 100), {}, []),
        ((410, 120, 31), {}, []),
        ((2.2, 1.1, 1.1), {}, []),
    ],
)
def test_only_a_first_trial_far_from_its_like_is_flagged(durations_s, fields, found):
    assert flagged(measured(durations_s, **fields)) == found


def test_a_job_of_fixed_length_shows_it_in_its_throughput():
    trials = measured((60, 60, 60), throughput=900)
    trials[0].throughput = 500
    assert flagged(trials) == [(1, "suspect")]


def test_each_node_has_its_own_first_and_a_warm_up_trial_is_the_remedy():
    trials = measured((20, 13, 14, 36, 14, 15, 40, 36, 14, 15))
    for row, node in zip(trials, "abbcccdddd", strict=True):
        row.nodes = node
    trials[6].set_aside = "warmup"
    assert flagged(trials) == [(4, "suspect")]


def test_false_alarms_are_rare():
    assert flagged_pct(1, 5000, trials=3, noise=0.05) < 0.5


def test_partial_loads_and_a_rebuild_give_the_same_verdicts(home):
    ingest, trials = home.ingest, measured((36, 13, 16, 15, 14, 15, 14, 40, 14, 15))
    for row in trials:
        ingest.store.write_measurement(row)
    query = "SELECT repetition, verdict FROM results WHERE verdict <> 'trusted'"
    seen = []
    for start, end in ((0, 1), (1, 4), (4, 7), (7, 10), (0, 1)):
        part = [row.model_copy(deep=True) for row in trials[start:end]]
        ingest.validate(batch := Batch.of_campaign(part[0].campaign_id, part + ingest.earliest_peers(part)))
        ingest.load(batch.trials)
        seen.append(home.rows(query))
    assert seen == [[]] + [[(1, "suspect")]] * 4
    home.lose_warehouse()
    home.rebuild()
    assert home.rows(query) == [(1, "suspect")]
    [(code, remedy)] = home.rows("SELECT code, remedy FROM findings")
    assert code == "cold_first_trial" and "warmup_trials" in remedy
    assert home.rows("SELECT duration_max_s, trusted_trials FROM case_summary") == [(40, 9)]
