"""The tests of speed-ups on a GPU, and those of what only a GPU has."""

import pytest

from tests.trial.probe.test_speedups import *  # noqa: F403
from tests.trial.probe.test_speedups import by_name

pytestmark = pytest.mark.gpu


def test_a_flag_that_the_script_turns_off_again_is_not_called_applied(sped_up):
    trial, _ = sped_up("turns_a_flag_off")
    speedups = by_name(trial)
    assert (speedups["tf32"].state, speedups["cudnn_benchmark"].state) == ("applied", "not_applicable")
    assert "step 5" in speedups["cudnn_benchmark"].reason
