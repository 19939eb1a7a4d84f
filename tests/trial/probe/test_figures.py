"""From the probe's log to figures."""

import json
import math
from random import Random

import pytest
from pytest import approx

from benchfleet.schema.measurement import Measurement
from benchfleet.schema.record import GpuRecord, Record
from benchfleet.suite.fleet import Host
from benchfleet.trial.figures.derive import derive
from benchfleet.trial.figures.job_report import JobReport
from benchfleet.trial.figures.nodes import NodeFigures, combine_nodes
from benchfleet.trial.probe.folder import parse_ranks
from benchfleet.trial.probe.inside.log import Log, _Block
from benchfleet.trial.probe.inside.steps import Extent, OpenStep, Size
from tests.quality.verdicts import codes, validated
from tests.trial.probe.logs import log_of
from tests.trial.replay import frames, replay


def probed(lines, card=None, **options):
    described = {"gpu_name": "NVIDIA H200"}
    return replay(card or frames(), probe=options, probe_lines=lines, described=described)


def test_energy_is_of_the_steady_steps_and_a_stopped_trial_ends_at_its_last_measured_step():
    card = frames(
        power_w=lambda t_s: 500 if 4 <= t_s < 8 else 100,
        health=lambda t_s: {"memory_bytes": 2e9 if t_s > 8.05 else 1e9},
    )
    trial = probed(log_of([0.5] * 4 + [0.1] * 40, stopped=True), card)
    assert (trial.first_step_s, trial.step_time_p99_s, trial.tokens_per_s) == approx((2, 0.1, 4000))
    assert (trial.gpu_energy_per_step_j, trial.gpu_energy_per_token_j) == approx((50, 0.125), rel=0.02)
    assert (trial.mfu_pct, trial.gpu_energy_per_sample_j) == approx((100 / 9.894, 12.5), rel=0.02)
    assert (trial.duration_s, trial.gpu_energy_j) == approx((8, 2400), rel=0.02)
    assert trial.gpu_memory_max_bytes == 1e9


def test_only_a_pause_with_a_name_is_left_out_of_rates_and_its_share_is_stored():
    times_s = [0.1] * 20 + [4.1] + [0.1] * 20
    saved = probed(log_of(times_s, each=lambda number: {"pause": "checkpoint"} if number == 22 else {}))
    assert (saved.throughput, saved.paused_pct, codes(saved)) == (approx(40), approx(50), {"steps_paused"})
    stalled = probed(log_of(times_s))
    assert (stalled.throughput, stalled.paused_pct, stalled.step_time_p99_s) == (approx(20), 0, 4.1)


def test_what_nearly_every_step_does_is_counted_and_said():
    trial = probed(log_of([0.1] * 20, pause="evaluation"))
    assert (trial.throughput, trial.paused_pct, codes(trial)) == (approx(40), 0, {"pauses_counted"})


@pytest.mark.parametrize("steps", range(20, 24))
def test_slow_steps_that_keep_coming_count_in_whole_cycles(steps):
    assert probed(log_of(([0.05, 0.05, 0.05, 0.45] * 6)[:steps])).throughput == approx(4 / 0.15)


def test_leaving_out_a_step_keeps_the_mix_of_kinds():
    def each(number):
        return {"kinds": {int(number % 4 == 1): 1}, "pause": "counting FLOPs" if number == 13 else None}

    assert probed(log_of([0.05, 0.05, 0.05, 0.45] * 8, each=each)).throughput == approx(4 / 0.15)


def test_the_first_step_of_a_shape_is_warm_up_only_if_its_later_ones_are_faster():
    def throughput(first_s, later_s):
        times_s = [0.02] * 14 + [first_s] + ([0.02] * 15 + [later_s]) * 6
        return probed(log_of(times_s, each=lambda n: {"kinds": {int(n % 16 == 0): 1}})).throughput

    assert throughput(0.7, 0.02) == approx(4 / 0.02)
    assert throughput(0.18, 0.18) == approx(4 / 0.03)


def test_steps_that_are_faster_only_until_the_workers_deliver_are_warm_up():
    times_s = [0.061] * 16 + [0.08, 0.09, 0.085] * 32
    assert probed(log_of(times_s)).throughput == approx(4 / 0.085, rel=0.01)


@pytest.mark.parametrize(
    "times_s",
    [([0.08] * 20 + [0.1] * 30) * 2, [0.1] * 20 + [0.3] * 60, [0.08] * 50 + [0.1] * 150],
    ids=["a cycle", "a large change", "a late change"],
)
def test_other_fast_openings_are_counted(times_s):
    assert probed(log_of(times_s)).throughput == approx(4 * len(times_s) / sum(times_s), rel=0.015)


def test_a_wait_for_data_is_not_taken_for_the_cost_of_a_new_shape():
    def each(number):
        return {"kinds": {int(number % 16 == 0): 1}, "wait_s": 0.68 * (number == 16)}

    times_s = [0.02] * 14 + [0.7] + [0.02] * 96
    assert probed(log_of(times_s, each=each)).throughput == approx(4 * 111 / sum(times_s), rel=0.015)


def test_a_batch_that_ramps_up_is_warm_up():
    batches = [16] * 30 + [32] * 20 + [48] * 10 + [64] * 21
    trial = probed(log_of([n / 640 for n in batches[1:]], each=lambda n: {"model": Size(batches[n - 1])}))
    assert (trial.samples_per_step, trial.throughput, trial.step_time_p50_s) == approx((64, 640, 0.1))


def test_a_few_calls_on_one_sample_at_the_end_are_not_taken_for_the_steady_state():
    times_s = [0.08] * 49 + [5] + [0.005] * 21
    trial = probed(log_of(times_s, each=lambda number: {"model": Size(256 if number <= 50 else 1)}))
    assert (trial.samples_per_step, trial.throughput) == approx((256, 3200))


def test_the_last_model_that_ran_for_long_is_measured_and_the_others_are_mentioned():
    def each(number):
        return {"stage": "first" if number <= 30 else "second" if number <= 50 else "head"}

    trial = probed(log_of([0.1] * 29 + [0.11] * 20 + [0.01] * 20, each=each))
    assert (trial.steps, trial.step_time_p50_s, codes(trial)) == (20, 0.11, {"several_models"})


def test_a_diverged_loss_is_null_and_named():
    trial = probed(log_of([0.1] * 9, each=lambda number: {"loss": "nan" if number == 10 else 1}))
    assert (trial.loss, codes(trial)) == (None, {"loss_diverged"})


def test_the_probe_sees_a_divergence_that_the_jobs_own_lines_hide():
    lines = log_of([0.1] * 9, each=lambda number: {"loss": "nan" if number > 5 else 1})
    trial = validated(replay(lines=[(5, {"loss": 0.0})], probe={}, probe_lines=lines))
    assert (trial.loss, codes(trial), trial.verdict) == (None, {"loss_diverged"}, "rejected")


@pytest.mark.parametrize(("losses", "mean"), [((9, math.inf, 2, 4), 3), ((2, 4, math.inf), "inf")])
def test_an_overflow_within_a_long_runs_line_counts_only_if_it_is_last(tmp_path, losses, mean):
    block = _Block(0, Random(0))
    for loss in losses:
        (step := OpenStep()).losses.append((loss, 1))
        block.add_time(step, 1, 1, (None, None))
        block.add_work(step, None, None, Log(tmp_path))
    assert block.line(None, "").loss == mean


def labelled(lines, **labels):
    trial = replay(probe={}, probe_lines=lines, described=labels)
    return [(finding.code, finding.verdict) for finding in trial.findings]


SUSPECT, REMARKED = [("mislabelled", "suspect")], [("mislabelled", "trusted")]


@pytest.mark.parametrize(
    ("label", "counted", "found"),
    [
        ("bfloat16", "fp32", SUSPECT),
        ("fp32", "bf16", SUSPECT),
        ("fp16", "bf16", SUSPECT),
        ("tf32", "fp32", SUSPECT),
        ("bf16-mixed", "bf16", []),
        ("float32", "tf32", []),
        ("mxfp8", "fp8", []),
        ("amp", "fp32", []),
    ],
)
def test_a_precision_that_the_steps_did_not_have(label, counted, found):
    assert labelled(log_of([0.1] * 9).replace("bf16", counted), precision=label) == found


@pytest.mark.parametrize(
    ("batch_size", "gpus", "ranks", "calls", "found"),
    [
        pytest.param(32, 1, 1, 1, [], id="as labelled"),
        pytest.param(8, 1, 1, 4, [], id="four micro-batches"),
        pytest.param(32, 2, 2, 1, [], id="a rank on each GPU"),
        pytest.param(16, 2, 1, 1, [], id="one process on two GPUs"),
        pytest.param(64, 1, 1, 1, SUSPECT, id="smaller"),
        pytest.param(24, 1, 1, 4, SUSPECT, id="no multiple"),
        pytest.param(16, 1, 1, 1, REMARKED, id="twice in one call"),
        pytest.param(64, 2, 2, 1, REMARKED, id="that of all GPUs"),
    ],
)
def test_a_batch_size_that_the_steps_did_not_have(batch_size, gpus, ranks, calls, found):
    def each(number):
        return {"model": Size(5 if number % 10 == 0 else 32), "extent": Extent(calls)}

    lines = "".join(log_of([0.1] * 40, rank=rank, ranks=ranks, each=each) for rank in range(ranks))
    assert labelled(lines, batch_size=batch_size, gpu_count=gpus) == found


def test_the_jobs_own_doubtful_rates_dont_matter_beside_the_probes():
    lines = [(5, f'[rank{rank}]: {{"throughput": 7}}') for rank in (0, 1)]
    trial = replay(lines=lines, probe={}, probe_lines=log_of([0.1] * 9))
    assert (trial.throughput, codes(trial)) == (approx(40), set())


def test_steps_and_tokens_are_priced_over_the_steady_steps_alone():
    trial = replay(probe={}, probe_lines=log_of([1, 1, *[0.1] * 20]), entry=Host(price_usd_per_hour=36))
    assert (trial.cost_per_step_usd, trial.cost_per_million_tokens_usd) == approx((0.001, 2.5))


@pytest.mark.parametrize("extra_bytes", [lambda n: 1e9 * (n > 20), lambda n: 1e6 * (7 * n % 11) + 1e5 * n])
def test_one_jump_of_memory_is_no_growth_and_nor_is_its_scatter(extra_bytes):
    trial = probed(log_of([0.1] * 40, each=lambda number: {"memory_bytes": 1e9 + extra_bytes(number)}))
    assert (trial.memory_growth_bytes_per_step, codes(trial)) == (0, set())


def test_flops_are_null_where_like_steps_differ_too_much_or_unlike_ones_were_not_counted():
    differing = probed(
        log_of([0.1] * 20) + json.dumps({"counted": [0, {"bf16": 3e13}, [1, 400, 40000]]}) + "\n"
    )
    uncounted = probed(log_of([0.1] * 20, each=lambda number: {"kinds": {number % 2: 1}}))
    assert "differ too much" in differing.unmeasured["flops_per_step"]
    assert "too few of them could be counted" in uncounted.unmeasured["flops_per_step"]


def test_an_fp4_step_is_held_against_the_fp4_peak():
    lines = log_of([0.1] * 20).replace("bf16", "fp4")
    trial = replay(frames(), probe={}, probe_lines=lines, described={"gpu_name": "NVIDIA B200"})
    assert trial.mfu_pct == approx(100 * 1e14 / 9e15)


def test_what_the_user_states_wins():
    trial = probed(log_of([0.1] * 20), samples_per_step=1, flops_per_step=1e12, peak_flops_per_s=1e14)
    assert (trial.throughput, trial.mfu_pct) == approx((10, 10))


def test_work_is_not_added_up_where_a_rank_is_missing_or_trained_twice():
    missing, twice = probed(log_of([0.1] * 20, ranks=2)), probed(log_of([0.1] * 20) * 2)
    assert (missing.step_time_p50_s, missing.throughput, missing.mfu_pct) == (0.1, None, None)
    assert (twice.step_time_p50_s, twice.throughput, codes(twice)) == (None, None, {"steps_unseen"})


def node(rank, started_s, power_w):
    def rows(_, column, gpu_index=None):
        return [(tick / 10, power_w) for tick in range(103)] if column == "power_w" else []

    names = {"trial_id": "t", "campaign_id": "c", "case_id": "c", "job": "job", "nodes": "a,b"}
    record = Record(
        described=Measurement(**names, status="succeeded", gpu_count=1, gpu_name="NVIDIA H200"),
        started_s=started_s,
        duration_s=10,
        power_interval_s=0.1,
        gpus=[GpuRecord(uuid=f"GPU-{rank}", index=0, counter_tick_s=0.1, lists_processes=True)],
        probe={},
        probe_sha256="seen",
    )
    lines = log_of([0.1] * 40, started_s + 2, rank, ranks=2, stopped=True, lag_s=0.01 + 0.1 * rank)
    progress = JobReport()
    progress.ranks = parse_ranks(lines.splitlines())
    return NodeFigures(derive(record, rows, progress), (record, rows), progress)


def test_ranks_on_two_nodes_with_different_clocks_give_the_whole_jobs_figures():
    trial = combine_nodes([node(0, 100, 300), node(1, 7000, 500)])
    assert (trial.throughput, trial.tokens_per_s, trial.mfu_pct) == approx((80, 8000, 100 / 9.894))
    assert (trial.gpu_energy_per_token_j, trial.gpu_energy_per_step_j) == approx((0.1, 80))
    assert (trial.duration_s, trial.gpu_energy_j) == approx((6, 4800))
    assert (trial.slowest_rank, trial.gpu_count, codes(trial)) == (1, 2, {"slow_rank"})


@pytest.mark.parametrize(("speedup", "teraflops"), [("bf16", 989.4), ("tf32", 494.7)])
def test_a_speedup_corrects_the_precision_that_the_job_prints_and_is_labelled_with(speedup, teraflops):
    lines = log_of([0.1] * 20).replace("bf16", speedup)
    lines += json.dumps({"speedups": [{"name": speedup, "state": "applied"}]}) + "\n"
    trial = replay(
        frames(),
        lines=[(1, {"compute_precision": "fp32"})],
        probe={"apply": [speedup]},
        probe_lines=lines,
        described={"gpu_name": "NVIDIA H200", "precision": "fp32"},
    )
    assert (trial.precision, trial.mfu_pct) == (speedup, approx(1e4 / teraflops, rel=0.01))
    assert "mislabelled" not in codes(trial)


def test_steps_that_live_off_the_batches_made_during_the_warm_up_are_not_steady():
    def wait_s(number):
        return 0.4 if number > 30 and number % 4 == 0 else 0.02 * (number == 9)

    lines = log_of([0.1 + wait_s(number) for number in range(2, 61)], each=lambda n: {"wait_s": wait_s(n)})
    assert (probed(lines).throughput, probed(lines).data_wait_pct) == approx((20, 50))
