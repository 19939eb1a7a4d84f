import pandas as pd
import pytest

from benchfleet.stats.history.changes import find_changes
from benchmarks.simulation import DATA, FIRST_NIGHT, as_results
from benchmarks.stopping import green_ai_hours

pytestmark = pytest.mark.usefixtures("data")


def test_stopping_saves_over_a_third_of_the_green_ai_hours():
    used_h, all_h = green_ai_hours()
    assert used_h <= 0.65 * all_h


def test_tigerbeetle_has_steps_and_its_spike_is_not_one():
    values = pd.read_csv(DATA / "series/tigerbeetle/series.csv")["value"].to_numpy(dtype=float)
    nights = {
        (change.first_at - FIRST_NIGHT).days for change in find_changes(as_results(values[None, :, None]))
    }
    assert {15, 71} <= nights
    assert min(nights) == 15
