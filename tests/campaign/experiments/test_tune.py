import re
from datetime import timedelta

import pytest

from benchfleet.errors import BadInput
from benchfleet.schema.learning import LearningRecord
from benchfleet.schema.speedups import APPLY_PARAMETER, Speedup, StepPart
from benchfleet.stats.sequential.tuning import MOST_RUNS
from benchfleet.suite.experiment import TunePlan, as_form
from tests.campaign.experiments.lab import CRASH, FULL_DISK
from tests.campaign.plans import NOW

AVAILABLE = ("tf32", "bf16", "fused_optimizer", "compile", "loader")
JOB = {"name": "train", "command": ["train", "{batch}", "{mask}"]}


class Transformer:
    """A made-up job on a GPU, with a clock. Each new graph takes a minute to compile, and then 15 s."""

    def __init__(self, lab, **suite):
        self.graphs, self.clock_s, self.start_up_s = set(), 0, 10
        lab.write(**{"variables": {"batch": 32, "mask": "causal"}, "jobs": [JOB]} | suite)
        lab.job = self.columns

    def step_s(self, has):
        products_s = 0.03 if "bf16" in has else 0.047 if "tf32" in has else 0.194
        return products_s + (0.01 if "compile" in has else 0.098) + 0.002 * ("fused_optimizer" not in has)

    def columns(self, trial):
        values, is_learning_run = trial.case.parameters, trial.set_aside == "warmup"
        has = set(values.get(APPLY_PARAMETER, "").split(","))
        if values["batch"] > 64:
            return {"status": "out_of_memory", "status_reason": "CUDA out of memory.", "duration_s": 7}
        step_s = self.step_s(has) * (values["batch"] / 32) ** 0.5 * (0.7 if values["mask"] == "none" else 1)
        graph = (*sorted(has & {"tf32", "bf16"}), values["batch"], values["mask"], is_learning_run)
        compile_s = 0 if "compile" not in has else 15 if graph in self.graphs else 60
        self.graphs |= {graph} if compile_s else set()
        duration_s = self.start_up_s + compile_s + (10 * step_s if is_learning_run else max(25 * step_s, 2))
        started_at, self.clock_s = NOW + timedelta(seconds=self.clock_s), self.clock_s + duration_s + 1
        losses = [(4.123 if values["mask"] == "causal" else 3.123) - step / 97 for step in range(10)]
        price = trial.entry.price_usd_per_hour
        return {
            "started_at": started_at,
            "duration_s": duration_s,
            "stopped_when_measured": True,
            "compile_s": compile_s,
            "throughput": values["batch"] / step_s,
            "throughput_unit": "samples/s",
            "samples_per_step": values["batch"],
            "tokens_per_step": 512 * values["batch"],
            "gpu_energy_per_step_j": step_s * (700 if "tf32" in has else 500),
            "cost_usd": price and price * duration_s / 3600,
            "cost_per_step_usd": price and price * step_s / 3600,
            "gpu_uuids": "GPU-0",
            "learning_record": LearningRecord(source="probe", losses=losses, steps=[*range(1, 11)]),
            "speedups": [
                Speedup(name=name, state="applied" if name in has else "available", lines=[f"  {name}()"])
                for name in AVAILABLE
            ],
        }


def outcomes(answer):
    return {row["changes"]: row["outcome"] for row in answer.rows}


def test_eight_minutes_hold_the_search_the_learning_checks_and_the_confirmation(lab):
    job = Transformer(lab)
    answer = lab.run(as_form(tune=True, time_budget_s=480, total_steps=100_000, price_usd_per_hour=3.6))
    winner = answer.rows[0]
    assert job.clock_s <= 480 and answer.is_success and [*outcomes(answer).values()].count("recommended") == 1
    assert {"bf16", "compile"} <= set(winner["changes"].split(",")) <= {"bf16", "fused_optimizer", "compile"}
    assert answer.value == winner["changes"] and 6.8 < winner["ratio_low"] <= winner["ratio"] < 7.4
    # The compiler's cache made every trial of the confirmation 45 s shorter than the user's run will be.
    assert re.search(
        r"100,000 steps: 8.17 h → 1.1\d h, .* kWh, \$29.4 → \$4.\d\d, with 60 s of", answer.summary
    )
    assert "What each adds: bf16 2.28×, fused_optimizer 1.05×, compile 3.20×." in answer.summary
    assert answer.summary.partition("\n\n")[2].splitlines()[0] == "  bf16()"
    assert {trial.set_aside for trial in lab.trials} == {"ab", "warmup"}


def test_a_tight_budget_goes_to_compiling_before_taking_changes_away(lab):
    job = Transformer(lab)
    job.start_up_s = 23
    answer = lab.run(as_form(tune=True, time_budget_s=480))
    assert "compile" in answer.value and job.clock_s <= 480 and "cut the search short" in answer.summary
    assert "in 2 fresh pairs" in answer.summary


class SmallKernels(Transformer):
    """Karpathy's `ng-video-lecture` as an H100 ran it: a step takes as long as the host or the GPU needs.

    Only the compiled times are made up.
    """

    def __init__(self, lab, start_up_s=19):
        super().__init__(lab)
        self.start_up_s = start_up_s

    def gpu_s(self, has):
        return (0.021 if "bf16" in has else 0.023 if "tf32" in has else 0.044) - 0.008 * ("compile" in has)

    def step_s(self, has):
        host_s = 0.058 + 0.012 * ("bf16" in has) - 0.004 * ("fused_optimizer" in has)
        return max(0.025 if "compile" in has else host_s, self.gpu_s(has))

    def columns(self, trial):
        has = set(trial.side.speedups)
        step_s, gpu_s = self.step_s(has), self.gpu_s(has)
        parts = [
            ("precision", gpu_s, ["bf16", "tf32"]),
            ("gpu_idle", step_s - gpu_s, ["compile", "fused_optimizer"]),
        ]
        return super().columns(trial) | {
            "step_parts": [
                StepPart(kind=kind, name=kind, time_s=s, share_pct=100 * s / step_s, speedups={*names} - has)
                for kind, s, names in parts
            ]
        }


@pytest.mark.parametrize("start_up_s", [10, 14, 19, 23])
def test_a_gain_that_the_host_hides_is_compiled_before_a_small_one_is_proven(lab, start_up_s):
    job = SmallKernels(lab, start_up_s)
    answer = lab.run(as_form(tune=True, time_budget_s=480))
    assert answer.outcome == "recommended" and job.clock_s <= 480
    assert answer.rows[0]["ratio"] == pytest.approx(58 / 25)


def test_nothing_is_compiled_with_changes_for_a_gpu_that_has_little_to_do(lab):
    job = SmallKernels(lab, start_up_s=10)
    job.gpu_s = lambda has: 0.002 if has & {"bf16", "tf32"} else 0.004
    assert lab.run(as_form(tune=True, time_budget_s=480)).value in ("compile", "fused_optimizer,compile")
    assert not any({"compile", "bf16"} <= set(trial.side.speedups) for trial in lab.added)


def test_a_suggested_speedup_that_there_was_no_time_for_is_named(lab):
    SmallKernels(lab)
    summary = lab.run(as_form(tune=True, time_budget_s=100)).summary
    assert "Not tried in that time, though its diagnosis suggests it: compile." in summary


def test_the_best_setting_is_compiled_if_the_likelier_one_fails(lab):
    job = SmallKernels(lab)
    lab.job = lambda trial: (
        job.columns(trial) | (CRASH if re.search("(bf16|tf32).*compile", trial.side.name) else {})
    )
    assert lab.run(as_form(tune=True)).value == "compile"


def test_a_few_long_gaps_between_trials_count_against_the_budget(lab):
    job = Transformer(lab)

    def columns(trial):
        job.clock_s += 28 * (len(lab.measured) in (4, 6, 8))
        return job.columns(trial)

    lab.job = columns
    answer = lab.run(as_form(tune=True, time_budget_s=480))
    assert answer.outcome == "recommended" and job.clock_s <= 480


def test_a_fault_of_the_host_in_the_first_trial_changes_no_choice(lab):
    job = Transformer(lab)
    lab.job = lambda trial: job.columns(trial) if lab.measured else FULL_DISK
    assert {"bf16", "compile"} <= set(lab.run(as_form(tune=True, time_budget_s=480)).value.split(","))


def test_a_faster_setting_that_there_was_no_time_to_confirm_is_named(lab):
    job = Transformer(lab)
    lab.job = lambda trial: (
        (found := job.columns(trial)) | {"duration_s": found["duration_s"] + found["compile_s"]}
    )
    answer = lab.run(as_form(tune=True, time_budget_s=480))
    assert "compile" not in answer.value
    assert re.search(r"Not confirmed: \S+,compile. It is 7.3\d× as fast", answer.summary)


def test_with_a_profile_it_starts_from_what_that_suggests(lab):
    job = Transformer(lab)
    part = StepPart(kind="precision", name="products", time_s=0.2, share_pct=60, speedups=["bf16"])
    lab.job = lambda trial: job.columns(trial) | {"step_parts": [part] * ("bf16" not in trial.side.name)}
    lab.run(as_form(tune=True, time_budget_s=480))
    assert [trial.side.name for trial in lab.added[:2]] == ["baseline", "bf16"]


def test_an_unsafe_speedup_is_named_and_never_run(lab):
    job = Transformer(lab)

    def columns(trial):
        found = job.columns(trial)
        found["speedups"][1] = Speedup(name="bf16", state="unsafe", reason="It rounds to 1.")
        return found

    lab.job = columns
    answer = lab.run(as_form(tune=True, time_budget_s=480))
    assert answer.summary.count("Not tried: bf16. It rounds to 1.") == 1 and "tf32" in answer.value
    assert not any("bf16" in trial.side.name for trial in lab.added)


def test_lines_for_one_place_are_pasted_together(lab):
    job = Transformer(lab)
    lines = {"bf16": ["# Before the training loop:", "one", "# At 9, edit", "# Mind", "# At 12:", "# Mind"]}
    lines["compile"] = ["# Before the training loop:", "two"]

    def columns(trial):
        found = job.columns(trial)
        speedups = [one.model_copy(update={"lines": lines.get(one.name, [])}) for one in found["speedups"]]
        return found | {"speedups": speedups}

    lab.job = columns
    summary = lab.run(as_form(tune=True, time_budget_s=480)).summary
    assert summary.endswith(
        "\n\n# At 9, edit\n# Mind\n# At 12:\n# Mind\n# Before the training loop:\none\ntwo"
    )


def test_a_short_run_does_not_repay_compiling(lab):
    Transformer(lab)
    answer = lab.run(as_form(total_tokens=500 * 32 * 512))
    assert answer.value == "bf16" and "Compiling takes longer than it saves" in answer.summary


def test_compiling_that_slows_the_steps_is_not_said_to_need_a_longer_run(lab):
    job = Transformer(lab)
    job.step_s = lambda has: (0.05 if "bf16" in has else 0.1) + 0.01 * ("compile" in has)
    answer = lab.run(as_form(total_steps=100_000))
    assert answer.value == "bf16" and "Compiling" not in answer.summary
    assert {row["reason"] for row in answer.rows if "compile" in row["changes"]} == {"Compiling adds nothing"}


@pytest.mark.parametrize(("starting_s", "ratio", "hours"), [(0.06, 10 / 11, None), (0.03, 1.25, "2.22")])
def test_more_workers_are_judged_with_the_starts_of_epochs(lab, starting_s, ratio, hours):
    job = Transformer(lab)
    job.step_s = lambda has: 0.05 if "loader" in has else 0.1
    starts = StepPart(kind="epoch", name="starting an epoch", time_s=starting_s, share_pct=50)
    lab.job = lambda trial: job.columns(trial) | {"step_parts": [starts] * ("loader" in trial.side.name)}
    answer = lab.run(as_form(total_steps=100_000))
    [row] = [row for row in answer.rows if row["changes"] == "loader"]
    assert row["ratio"] == pytest.approx(ratio) and "with the starts of epochs" in row["reason"]
    assert answer.outcome == ("recommended" if hours else "no_gain")
    assert not hours or f"2.78 h → {hours} h" in answer.summary


def test_other_work_is_offered_apart_and_other_learning_is_rejected(lab):
    Transformer(lab)
    answer = lab.run(as_form(tune_vary=["batch=32,64,128", "mask=causal,none"]))
    assert answer.value == "bf16,fused_optimizer,compile"
    assert {outcome for changes, outcome in outcomes(answer).items() if "batch=128" in changes} == {"failed"}
    assert outcomes(answer)["mask=none"] == "rejected"
    assert "Offered apart: batch=64 adds 1.41×, unconfirmed. It changes the work a step" in answer.summary
    assert "Not recommended: mask=none. Its learning differs: from step 1" in answer.summary


@pytest.mark.parametrize("first_round", [0, MOST_RUNS + 1])
def test_a_loss_that_blows_up_after_the_learning_check_is_not_recommended(lab, first_round):
    job = Transformer(lab)

    def columns(trial):
        blows_up = "bf16" in trial.side.name and trial.round >= first_round
        return job.columns(trial) | {"loss_curve": {1: 7, 8: 11, 16: 100 if blows_up else 12}}

    lab.job = columns
    answer = lab.run(as_form(tune=True))
    assert answer.value == "tf32,fused_optimizer,compile"
    [line] = [line for line in answer.summary.splitlines() if line.startswith("Not recommended")]
    assert "bf16" in line and "from step 16 its loss is about 100, where the baseline's is 12" in line


@pytest.mark.parametrize("metric", ["cost", "cost_usd"])
def test_cost_is_that_of_a_step_and_not_of_a_stopped_trial(lab, metric):
    Transformer(lab)
    answer = lab.run(as_form(tune=True, metric=metric, price_usd_per_hour=3.6))
    baseline, *_, winner = sorted((t for t in lab.trials if t.set_aside == "ab"), key=lambda t: t.throughput)
    assert winner.cost_usd > baseline.cost_usd
    assert answer.rows[0]["ratio"] == pytest.approx(0.294 / 0.04)
    assert "A million tokens: $0.0179 → $0.00244" in answer.summary


def test_energy_can_have_another_winner(lab):
    job = Transformer(lab)
    job.step_s = lambda has: 0.25 if "tf32" in has else 0.3
    assert lab.run(as_form(tune=True)).value == "tf32"
    answer = lab.run(as_form(tune=True, metric="energy"))
    assert (answer.outcome, answer.is_success) == ("no_gain", True) and "to gain 5%" in answer.summary


def test_resuming_replays_the_search(lab):
    Transformer(lab)
    stopped = lab.run(as_form(tune=True), stop_after=6)
    assert (stopped.outcome, stopped.remedy) == ("undecided", "resume") and "best so far" in stopped.summary
    assert "rejected" not in outcomes(stopped).values()
    measured = set(lab.measured)
    assert lab.run({"resume": stopped.campaign_id}).outcome == "recommended"
    assert measured.isdisjoint(trial.id for trial in lab.added)


@pytest.mark.parametrize(
    ("trials_of_pairs", "wait_s", "resumed"), [(1, 86_400, {}), (6, 0, as_form(time_budget_s=1800))]
)
def test_no_pair_has_trials_from_before_and_after_a_resume(lab, trials_of_pairs, wait_s, resumed):
    job = Transformer(lab)
    job.start_up_s, step_s = 15, job.step_s
    asked = as_form(tune=True, time_budget_s=300)
    lab.run(asked)
    trials = sum(trial.round < MOST_RUNS for trial in lab.added) + trials_of_pairs
    stopped = lab.run(asked, stop_after=trials)
    job.clock_s, job.step_s = job.clock_s + wait_s, lambda has: 1.1 * step_s(has)
    answer = lab.run({"resume": stopped.campaign_id} | resumed)
    winner = answer.rows[0]
    changes = set(winner["changes"].split(","))
    assert ("compile" in changes) == bool(resumed)
    assert winner["ratio"] == pytest.approx(step_s(set()) / step_s(changes))
    assert f"A step: {1100 * step_s(set()):.0f} ms → " in answer.summary


def test_a_job_that_does_not_run_is_told_so(lab):
    Transformer(lab)
    lab.job = lambda trial: CRASH
    answer = lab.run(as_form(tune=True))
    assert answer.summary == "Can't tune it: as it is, the job crashes (failed: It exited with 1)."
    assert (answer.is_success, answer.remedy, answer.trials) == (False, None, 1)


@pytest.mark.parametrize(
    ("asked", "suite", "message"),
    [
        ({"tune_vary": ["batch=32"]}, {}, "two or more different values"),
        ({"tune_vary": ["batch=32,many"]}, {}, "vary: batch: 'many' is not a whole number"),
        ({"tune_vary": ["batch=1,2", "batch=1,3"]}, {}, "given twice"),
        (
            {"tune_vary": ["idle=1,2"]},
            {"variables": {"batch": 1, "mask": "", "idle": 1}},
            "doesn't read idle",
        ),
        ({"tune": True}, {"jobs": [JOB | {"matrix": {"n": [1, 2]}}]}, "there are 2 cases"),
        ({"tune": True, "vary": "batch=1,2"}, {}, "a tuning alone"),
        ({"total_steps": 1, "total_tokens": 1}, {}, "not both"),
    ],
)
def test_bad_input_is_refused(lab, asked, suite, message):
    Transformer(lab, **suite)
    with pytest.raises(BadInput, match=message):
        lab.plan(as_form(**asked))


def test_every_side_is_found_by_its_changes():
    plan = TunePlan(values=[("flag", ["--slow", ""]), ("size", [1, 2, 4])])
    for index in range(plan.side_count):
        side = plan.side(index)
        changes = dict.fromkeys(side.speedups) | {name: str(value) for name, value in side.variables.items()}
        assert plan.index_of(changes) == index
