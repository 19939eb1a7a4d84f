"""The tests of learning runs on a GPU, whose kernels don't give the same bits twice."""

import pytest

from tests.trial.probe.test_learning import (  # noqa: F401
    test_a_bug_differs_and_says_where,
    test_a_harmless_change_is_within_noise,
    test_random_numbers_that_cannot_be_shared_are_no_difference,
    trials,
)

pytestmark = pytest.mark.gpu
