import pytest

from benchfleet.stats.compare.throughput_units import RATE_COLUMNS, NoCommonUnit, in_one_unit


def rate(throughput, unit, **columns):
    return dict.fromkeys(RATE_COLUMNS) | {"throughput": throughput, "throughput_unit": unit} | columns


PROBED = rate(640, "samples/s", samples_per_step=32, batch_size=32, gpu_count=1, step_time_p50_s=0.05)
PROBED_TEXT = PROBED | {"tokens_per_step": 3200, "tokens_per_s": 64_000}
KERAS = rate(10, "steps/s", batch_size=32, gpu_count=1)


@pytest.mark.parametrize(
    ("trials", "unit", "values"),
    [
        ([rate(1, "GB/s"), rate(2, "GB/s")], "GB/s", [1, 2]),
        (
            [rate(320, "images/s"), rate(5, "sequences/s"), rate(6, "img/sec"), PROBED],
            "samples/s",
            [320, 5, 6, 640],
        ),
        ([rate(32_000, "tokens/s"), PROBED_TEXT], "tokens/s", [32_000, 64_000]),
        ([rate(32_000, "tokens/s"), PROBED | {"tokens_per_step": 3200}], "tokens/s", [32_000, 64_000]),
        ([rate(4000, "tokens/s/GPU", tokens_per_s=32_000), PROBED_TEXT], "tokens/s", [32_000, 64_000]),
        ([rate(10, "steps/s", tokens_per_s=32_000), PROBED_TEXT], "tokens/s", [32_000, 64_000]),
        ([rate(10, "steps/s", samples_per_step=128), PROBED], "samples/s", [1280, 640]),
        ([rate(500, "tokens/s", samples_per_step=2, tokens_per_step=100), PROBED], "samples/s", [10, 640]),
        ([rate(9, "tokens/s", tokens_per_s=9), PROBED_TEXT | {"padding_pct": 30}], "tokens/s", [9, 64_000]),
        ([KERAS, PROBED], "samples/s", [320, 640]),
        ([KERAS | {"gpu_count": 0}, PROBED], "samples/s", [320, 640]),
    ],
)
def test_throughputs_are_put_into_a_unit_that_all_have(trials, unit, values):
    converted = in_one_unit(trials)
    assert (converted.unit, converted.values) == (unit, values)
    assert (converted.remark is None) == (unit == "GB/s")


@pytest.mark.parametrize(
    ("trials", "remedy"),
    [
        pytest.param([KERAS | {"batch_size": None}, PROBED], "`batch_size`", id="no batch size"),
        pytest.param([KERAS | {"batch_size": 64}, PROBED], "`probe: true`", id="another batch size"),
        pytest.param([KERAS | {"gpu_count": 8}, PROBED], "`probe: true`", id="GPUs that may be idle"),
        pytest.param([KERAS | {"gpu_count": None}, PROBED], "`probe: true`", id="unknown GPUs"),
        pytest.param([KERAS | {"gpu_count": 0, "nodes": "a,b"}, PROBED], "`probe: true`", id="two nodes"),
        pytest.param([KERAS | {"step_time_p50_s": 0.1}, PROBED], "`probe: true`", id="updates of weights"),
        pytest.param([KERAS, PROBED | {"samples_per_step": 128}], "`probe: true`", id="accumulation"),
        pytest.param([KERAS, PROBED | {"samples_per_step": 30}], "`probe: true`", id="partial batches"),
        pytest.param([KERAS, PROBED | {"samples_per_step": None}], "`probe: true`", id="a mere label"),
        pytest.param([KERAS | {"throughput_unit": "it/s"}, PROBED], "`probe: true`", id="maybe epochs"),
        pytest.param([rate(9, "tokens/s"), PROBED], "one unit", id="no tokens seen"),
        pytest.param([rate(9, "tokens/s"), PROBED_TEXT | {"padding_pct": 30}], "padding", id="padding"),
        pytest.param([rate(9, None), PROBED], "no unit against samples/s", id="no unit"),
        pytest.param([rate(9, "images/s/GPU"), PROBED], "one unit", id="one GPU's share"),
    ],
)
def test_what_does_not_follow_exactly_is_refused_with_a_remedy(trials, remedy):
    with pytest.raises(NoCommonUnit, match=remedy):
        in_one_unit(trials)
