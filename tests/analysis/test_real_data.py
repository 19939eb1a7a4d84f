import json

import pandas as pd
import pytest

from benchfleet.analysis.changes import find_changes
from benchfleet.analysis.compare import compare
from benchfleet.analysis.stability import is_unstable
from benchmarks.simulation import DATA, FIRST_NIGHT, as_results, green_ai
from benchmarks.stopping import green_ai_hours

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the real data in ../shared/data is missing")

EXPECTED_NAMES = {
    "duration_s": "seconds",
    "gpu_energy_j": "gpu_j",
    "cpu_energy_j": "pkg_j",
    "dram_energy_j": "ram_j",
}


def test_green_ai_p_and_a12_match():
    expected = json.loads((DATA / "expected.json").read_text())["greenai_train"]
    rows = compare(green_ai(), by="framework")
    assert len(rows) == 24
    for row in rows:
        answer = expected[row.job][EXPECTED_NAMES[row.metric]]
        means = answer["mean_of_files"]
        assert (row.value, row.baseline) == ("PyTorch", "TensorFlow")
        assert row.p_value == pytest.approx(answer["p_mann_whitney_exact"])
        assert row.a12 == answer["a12_pytorch_greater"]
        assert row.ratio == pytest.approx(means["PyTorch"] / means["TensorFlow"], rel=1e-5)
        assert row.outcome == ("worse" if row.a12 else "better")


def test_no_green_ai_case_is_unstable():
    assert [is_unstable(case) for _, case in green_ai().groupby("case_id")["duration_s"]] == [False] * 12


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
