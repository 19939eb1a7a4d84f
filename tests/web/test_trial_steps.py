"""A trial's page draws step time, loss and memory over its steps."""

import hashlib
import json
import math

import pytest

from benchfleet.campaign.sample import SAMPLE
from benchfleet.schema.metrics import METRICS
from benchfleet.schema.raw_format import EVENTS_FILE, PROBE_FILE, RECORD_FILE, encode
from benchfleet.schema.record import Record
from benchfleet.store.raw import trial_key
from benchfleet.trial.probe.inside.steps import Step
from tests.store.warehouse.trials import trial

SAMPLE_TRIAL = min(SAMPLE.glob("campaigns/*/trials/*/probe.jsonl")).parent


@pytest.fixture
def stored(site):
    def store(probe=None, events=(), **columns):
        """Returns the trial's id and its folder. `probe` is the text of its log."""
        site.load([one := trial(**columns)])
        folder = site.settings.home / "raw" / trial_key(one.campaign_id, one.trial_id)
        folder.mkdir(parents=True)
        texts = {EVENTS_FILE: "".join(json.dumps([1.0, True, event]) + "\n" for event in events)}
        texts |= {PROBE_FILE: probe} if probe else {}
        record = Record.model_validate_json((SAMPLE_TRIAL / RECORD_FILE).read_text())
        for name, text in texts.items():
            (folder / name).write_text(text)
        sums = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items()}
        record.events_sha256, record.probe_sha256 = sums[EVENTS_FILE], sums.get(PROBE_FILE)
        (folder / RECORD_FILE).write_bytes(encode(record))
        return one.trial_id, folder

    return store


def log_of(fields_of, count=60):
    """A log of steps of about 100 ms, with whatever `fields_of` gives for a step's number."""
    lines, ended_s = [{"rank": 0, "ranks": 1}], 0
    for number in range(1, count + 1):
        fields = {"time_s": 0.1 + number % 2 / 100} | fields_of(number)
        ended_s += fields["time_s"]
        lines.append({"timed": Step(number, ended_s, **fields)})
    return "".join(json.dumps(line) + "\n" for line in lines)


def charts(site, trial_id):
    return {
        figure["layout"]["yaxis"]["title"]["text"]: figure for figure in site.figures("trial", id=trial_id)
    }


def test_slow_steps_are_marked_at_the_edge_and_do_not_flatten_the_steady_ones(site, stored):
    slow = {1: {"time_s": 30}, 20: {"time_s": 5, "pause": "evaluation"}, 40: {"time_s": 9}}
    trial_id, _ = stored(log_of(lambda number: slow.get(number, {})))
    [(label, figure)] = charts(site, trial_id).items()
    low, high = figure["layout"]["yaxis"]["range"]
    assert label == "Step time (ms)" and 95 < low < 100 and 110 < high < 115
    line, unnamed, warm_up, evaluation = figure["data"]
    assert 20 not in line["x"] and (warm_up["name"], warm_up["x"][0]) == ("warm-up", 1)
    assert (evaluation["name"], evaluation["text"], unnamed["x"]) == ("evaluation", ["Step 20: 5,000"], [40])
    assert 110 < evaluation["y"][0] < high and evaluation["marker"]["symbol"] == ["triangle-up"]
    assert "evaluation (up to 5,000 ms)" in site.html("trial", id=trial_id)


def test_loss_and_memory_are_drawn_where_they_are_known(site, stored):
    def fields_of(number):
        loss = 10 - number / 10 if number < 59 else math.nan if number == 59 else math.inf
        return {"loss": loss, "memory_bytes": None if number % 10 else number * 2**30}

    trial_id, _ = stored(log_of(fields_of))
    found = charts(site, trial_id)
    assert list(found) == ["Step time (ms)", "Loss", "Host memory (GiB)"]
    line, crosses = found["Loss"]["data"]
    assert (line["y"][0], line["y"][-2:], crosses["x"]) == (9.9, [None, None], [59, 60])
    memory = found["Host memory (GiB)"]["data"][0]
    assert memory["x"] == memory["y"] == [10, 20, 30, 40, 50, 60]


def test_a_released_probes_log_is_drawn_with_the_loss_that_its_job_printed(site, stored):
    trial_id, _ = stored((SAMPLE_TRIAL / PROBE_FILE).read_text(), [{"step": 10, "loss": 2.5}])
    found = charts(site, trial_id)
    assert found["Step time (ms)"]["data"][0]["x"][-1] == 100
    assert found["Loss"]["data"][0]["y"] == [2.5]


def test_reports_are_drawn_for_one_rank_across_epochs_and_without_evaluation(site, stored):
    epoch = [
        {"phase": "train"},
        {"step": 0, "loss": 3, "step_time_s": 2, "rank": "0"},
        {"step": 0, "loss": 50, "rank": "1"},
        {"step": 1, "loss": 2, "rank": "0"},
        {"phase": "evaluation", "step": 1, "loss": 70},
    ]
    found = charts(site, stored(events=epoch * 2)[0])
    losses, times = (found[label]["data"][0] for label in ("Loss", "Step time (s)"))
    assert (losses["x"], losses["y"], times["x"]) == ([0, 1, 2, 3], [3, 2, 3, 2], [0, 2])


def test_many_reports_are_thinned_and_keep_their_peak(site, stored):
    events = [{"step": step, "loss": 9 if step == 4321 else 1 + step % 7 / 10} for step in range(10_000)]
    line = charts(site, stored(events=events)[0])["Loss"]["data"][0]
    assert len(line["x"]) < 1300 and line["y"][line["x"].index(4321)] == 9


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda path: path.unlink(), "probe.jsonl is no longer in the store"),
        (lambda path: path.write_text(log_of(lambda _: {}, count=30)), "checksum differs"),
        (lambda path: path.with_name(RECORD_FILE).write_text("{"), "record.json is damaged"),
    ],
)
def test_a_pruned_or_damaged_log_gets_a_sentence_and_no_chart(site, stored, harm, words):
    trial_id, folder = stored(log_of(lambda _: {}))
    harm(folder / PROBE_FILE)
    assert words in site.html("trial", id=trial_id)
    assert charts(site, trial_id) == {}


def test_the_tables_have_the_figures_of_steps_and_the_reasons_for_those_that_are_null(site, stored):
    reasons = {"gpu_allocated_peak_bytes": "The job has no GPU."}
    columns = {"steps": 60, "recompilations": 0, "memory_growth_bytes_per_step": -(2**21)}
    trial_id, _ = stored(unmeasured=reasons, **columns)
    rows = {
        row["Figure"]: (row["Value"], row["Notes"])
        for name in ("steps", "memory-and-cost")
        for row in site.table("trial", name, id=trial_id)
    }
    assert rows["Recompilations"][0] == "0.0"
    assert "-2 MiB" in rows["Host memory growth per step (bytes)"][1]
    assert "The job has no GPU." in rows["Peak allocated GPU memory (bytes)"][1]
    assert f">{list(METRICS)[-1]}<" in site.html("trial", id=trial_id)
