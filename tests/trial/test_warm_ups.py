"""A pool's new allocation is as cold as a night's first trial."""

import pytest

from benchfleet.trial import steps
from benchfleet.trial.mailbox import HOLDER_VARIABLE

# It is slow until it has filled a cache, which needs its `before` command.
COLD_AT_FIRST = """
echo ran >> diary; test -e ready && rm ready || exit 3
if [ -e cache ]; then say throughput=100; else touch cache; say throughput=10; fi
"""


@pytest.fixture
def run(machine):
    def run(allocation, script=COLD_AT_FIRST, warmups=1, **fields):
        spec = machine.trial(script, before=[["touch", "ready"]], gpus=0)
        suite = spec.suite.model_copy(update={"warmup_trials": warmups})
        spec = spec.model_copy(update={"suite": suite, "campaign_id": "night", "lane": "lane"} | fields)
        if machine.env.get(HOLDER_VARIABLE) != allocation:
            (machine.folder / "cache").unlink(missing_ok=True)
        machine.env[HOLDER_VARIABLE] = allocation
        (diary := machine.folder / "diary").write_text("")
        node = machine.worker()
        steps.run("provision", node, spec)
        measured = steps.measure(node, spec)
        assert steps.restore(node, spec.id) == []
        return measured, len(diary.read_text().split())

    return run


def test_a_case_is_warmed_up_once_in_each_allocation(run):
    trials = [run("first", set_aside="warmup"), run("first"), run("second"), run("second")]
    assert [(trial.throughput, runs) for trial, runs in trials] == [(10, 1), (100, 1), (100, 2), (100, 1)]
    has_action = ["warm_up" in {action.action for action in trial.preparation} for trial, _ in trials]
    assert has_action == [False, False, True, False]


def test_another_revision_or_campaign_has_warm_ups_of_its_own_and_a_suite_without_any_has_none(run):
    assert run("only", warmups=0)[1] == 1
    assert run("only", warmups=2)[1] == 3
    assert run("only", pins={"code": "another"})[1] == 2
    assert run("only", campaign_id="next night")[1] == 2


def test_a_warm_up_that_fails_is_the_trials_result_with_its_output(run, machine):
    measured, runs = run("only", "echo ran >> diary; echo 'CUDA out of memory' >&2; exit 1")
    assert (measured.status, runs) == ("out_of_memory", 1)
    assert "CUDA out of memory" in (machine.files(measured) / "output.log").read_text()
