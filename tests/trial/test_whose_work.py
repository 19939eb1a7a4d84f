"""Work that several processes or nodes report, and samples that belong to no phase."""

import json

import pytest
from pydantic import ValidationError
from pytest import approx

from benchfleet.schema.event import Event
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.record import ParseStats, Record
from benchfleet.suite.job import ParserChoice
from benchfleet.trial.figures.derive import derive
from benchfleet.trial.figures.job_report import EventLog, read_job_report
from benchfleet.trial.figures.nodes import NodeFigures, combine_nodes
from benchfleet.trial.parsers.registry import make_parser
from tests.quality.verdicts import codes, validated
from tests.trial.replay import frames, replay

LABELS = {
    "launcher's label": lambda rank, line: f"[default{rank}]:{json.dumps(line)}",
    "own rank": lambda rank, line: line | {"rank": rank},
    "no label": lambda _, line: line,
}
each_label = pytest.mark.parametrize("label", LABELS.values(), ids=LABELS)
RATES = {
    "once": [(5, {"throughput": 100})],
    "often": [(at_s, {"throughput": 100}) for at_s in (3, 5, 7)],
    "by step": [(step, {"step": step, "throughput": 100}) for step in (3, 5, 7)],
    "final": [(5, {"throughput": 90}), (7, {"throughput": 100, "final": True})],
    "tokens": [(at_s, {"tokens_per_s": 100}) for at_s in (3, 5, 7)],
}
SAMPLES = [(1, {"phase": "train", "epoch": 1}), (3, {"samples": 200}), (5, {"samples": 200})]


def of_eight_ranks(label, lines, work_of=None):
    printed = [(at_s + rank / 1000, label(rank, line)) for at_s, line in lines for rank in range(8)]
    return replay(lines=printed, parser=make_parser(ParserChoice(work_of=work_of)), rank_count=8)


@each_label
@pytest.mark.parametrize("lines", RATES.values(), ids=RATES)
def test_the_rates_of_eight_ranks_are_suspect_unless_the_job_says_whose_they_are(label, lines):
    assert codes(of_eight_ranks(label, lines)) == {"several_ranks"}
    for work_of, throughput in (("rank", 800), ("job", 100)):
        trial = of_eight_ranks(label, lines, work_of)
        assert (trial.throughput, codes(trial)) == (throughput, set())


@each_label
def test_each_ranks_own_samples_are_added(label):
    trial = of_eight_ranks(label, SAMPLES, "rank")
    assert (trial.samples, trial.throughput, codes(trial)) == (3200, approx(800, rel=0.01), set())


def test_the_whole_jobs_samples_count_once_if_the_ranks_can_be_told_apart():
    trial = of_eight_ranks(LABELS["own rank"], SAMPLES, "job")
    assert (trial.samples, trial.throughput, codes(trial)) == (400, 100, set())
    assert codes(of_eight_ranks(LABELS["no label"], SAMPLES, "job")) == {"several_ranks"}


def test_unequal_ranks_are_summed_and_a_line_can_say_whose_work_it_is():
    own = [{"throughput": rate, "flops_per_step": rate, "work_of": "rank"} for rate in (100, 100, 400)]
    trial = replay(lines=[(5, line | {"rank": rank}) for rank, line in enumerate(own)])
    assert (trial.throughput, trial.flops_per_step, codes(trial)) == (600, 600, set())


def test_each_ranks_first_tokens_took_an_unknown_time():
    lines = [(at_s, {"tokens": 200}) for at_s in (3, 5, 7)]
    assert of_eight_ranks(LABELS["own rank"], lines, "rank").tokens_per_s == approx(800, rel=0.01)


@pytest.mark.parametrize(("line", "rank_count"), [({"rank": 0}, 8), ({}, 0)])
def test_a_share_is_not_taken_for_the_total(line, rank_count):
    trial = replay(lines=[(5, {"throughput": 100, "work_of": "rank"} | line)] * 2, rank_count=rank_count)
    assert codes(trial) == {"several_ranks"}


@pytest.mark.parametrize("reports", [1, 7, 9, 16])
def test_one_of_eight_ranks_may_report_for_all(reports):
    lines = [(2 + number / 2, {"throughput": 800}) for number in range(reports)]
    assert codes(replay(lines=lines, rank_count=8)) == set()


@pytest.mark.parametrize(("work_of", "expected"), [(None, (100, {"several_ranks"})), ("rank", (300, set()))])
def test_ranks_without_labels_are_counted_from_their_environments(machine, work_of, expected):
    ranks = "for n in 0 1 2; do RANK=$n sh -c 'sleep 1.5; echo throughput: 100' & done; wait"
    parser = {"name": "regex", "pattern": r"throughput: (?P<throughput>\d+)", "work_of": work_of}
    trial = machine.measure(ranks, parser=parser)
    assert (trial.throughput, codes(trial)) == expected


def test_a_known_format_takes_no_work_of():
    with pytest.raises(ValidationError, match="only jsonl and regex take work_of"):
        ParserChoice(name="megatron", work_of="rank")


def of_nodes(folder, *lines_by_node, is_free_form=True):
    """Each node has a clock of its own."""
    parts = []
    for rank, lines in enumerate(lines_by_node):
        (own := folder / str(rank)).mkdir()
        log, started_s = EventLog(own / "events.jsonl", 1e6), 1000 * rank
        for at_s, line in lines:
            log.add(Event(**line), started_s + at_s, timed_by_job=True)
        log.close()
        names = {"trial_id": "t", "campaign_id": "c", "case_id": "c", "job": "job", "nodes": "a,b"}
        record = Record(
            described=Measurement(**names, status="succeeded"),
            started_s=started_s,
            duration_s=6,
            power_interval_s=0.1,
            heard=ParseStats(is_free_form=is_free_form),
        )
        report, rows = read_job_report(own.joinpath, record), lambda *_: []
        parts.append(NodeFigures(derive(record, rows, report), (record, rows), report))
    return validated(combine_nodes(parts))


@pytest.mark.parametrize(
    ("work_of", "samples", "verdict"),
    [(None, 400, "suspect"), ("job", 400, "trusted"), ("rank", 800, "trusted")],
)
def test_two_nodes_that_each_count_samples(tmp_path, work_of, samples, verdict):
    lines = [(0, {"work_of": work_of}), *SAMPLES]
    trial = of_nodes(tmp_path, lines, lines)
    assert (trial.samples, trial.epochs[0].samples, trial.throughput) == (samples, samples, samples / 4)
    assert trial.verdict == verdict


@pytest.mark.parametrize(("second", "expected"), [([300], (400, "trusted")), ([], (100, "suspect"))])
def test_the_nodes_own_rates_are_added_if_all_gave_one(tmp_path, second, expected):
    lines = ([(5, {"throughput": rate, "work_of": "rank"}) for rate in rates] for rates in ([100], second))
    trial = of_nodes(tmp_path, *lines)
    assert (trial.throughput, trial.verdict) == expected


def test_a_known_formats_figures_are_the_whole_jobs_on_every_node(tmp_path):
    trial = of_nodes(tmp_path, *[[(5, {"throughput": 100})]] * 2, is_free_form=False)
    assert (trial.throughput, trial.verdict) == (100, "trusted")


def test_samples_with_no_phase_are_timed_from_their_first_report():
    card = frames(power_w=lambda t_s: 500 if t_s > 5 else 100)
    trial = replay(card, lines=[(at_s, {"samples": 100}) for at_s in (6, 7, 8, 9)])
    assert (trial.samples, trial.throughput, codes(trial)) == (400, 100, set())
    assert trial.gpu_energy_per_sample_j == approx(5, rel=0.03)
    assert "unphased_rate_2" in trial.corrections


@pytest.mark.parametrize("times_s", [[9], [9, 9.001, 9.002]])
def test_a_rate_that_has_to_include_start_up_is_suspect(times_s):
    trial = validated(replay(lines=[(at_s, {"samples": 100}) for at_s in times_s]))
    assert (codes(trial), trial.verdict) == ({"not_training_alone"}, "suspect")
