import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchfleet.suite.variables import BatchSearch
from benchfleet.trial import steps
from benchfleet.trial.provision import largest_that_fits

TABLE = {"by_gpu_memory_gib": {16: 64, 48: 256, 80: 512}}


@given(st.integers(8, 5000), st.sampled_from([1, 2, 8]))
def test_the_search_finds_the_largest_multiple(most, multiple):
    found = largest_that_fits(BatchSearch(multiple_of=multiple), lambda size: size <= most)
    assert found == min(most, 4096) // multiple * multiple


@pytest.mark.parametrize(("memories_gib", "size"), [([45], 256), ([80, 24], 64), ([141], 512), ([8], None)])
def test_the_table_goes_by_the_smallest_card(machine, memories_gib, size):
    for memory_gib in memories_gib:
        machine.add_gpu(memory_gib=memory_gib)
    worker, trial = machine.worker(), machine.trial("true", batch_size=TABLE)
    if size is None:
        with pytest.raises(steps.TrialEnded, match="no entry for 8 GiB"):
            steps.provision(worker, trial)
    else:
        steps.provision(worker, trial)
        assert worker.lock.lease().state["batch_size"] == size


def test_the_search_is_outside_the_measured_run(machine):
    script = "if [ $1 -gt 24 ]; then echo CUDA out of memory; exit 1; fi; say samples=$SIZE; echo $2"
    rule = {"largest_that_fits": {"max": 64, "multiple_of": 8, "arguments": ["searching"]}}
    trial = machine.measure(script, arguments=["{batch_size}"], env={"SIZE": "{batch_size}"}, batch_size=rule)
    assert (trial.status, trial.batch_size, trial.samples) == ("succeeded", 24, 24)
    assert "searching" not in (machine.files(trial) / "output.log").read_text()


@pytest.mark.parametrize(("said", "reason"), [("CUDA out of memory", "lower min"), ("typo", "line: typo")])
def test_a_search_that_cannot_succeed_says_why(machine, said, reason):
    trial = machine.measure(f"echo {said}; exit 1", batch_size={"largest_that_fits": {"max": 2}})
    assert (trial.status, reason in trial.status_reason) == ("failed", True)
