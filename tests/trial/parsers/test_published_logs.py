"""Real programs' logs give their published figures."""

from statistics import median

from pytest import approx

from benchfleet.trial.parsers.base import EventReader
from benchfleet.trial.parsers.dllogger import read_record
from benchfleet.trial.parsers.mlperf import MlPerf


def test_tf_official_leaves_out_the_first_window(measure, data, expected):
    trials = [measure("tf_official", log.read_text()) for log in sorted(data.glob("keras/dlperf/**/*.log"))]
    rates = [round(trial.throughput, 2) for trial in trials]
    assert rates == expected["keras_dlperf_1n1g"]["examples_per_s_first_window_dropped"]
    assert median(rates) == expected["keras_dlperf_1n1g"]["published_median"]
    assert (trials[0].loss, trials[0].accuracy) == approx((10.4633, 0.6128), abs=1e-4)
    assert (trials[0].throughput_unit, trials[0].findings) == ("examples/s", [])


def test_dllogger_summary(measure, data, expected):
    text, answer = (data / "dllogger/eventbert/dllogger.json").read_text(), expected["dllogger_eventbert"]
    assert read_record(text.splitlines()[-1]).numbers == answer
    trial = measure("dllogger", text)
    assert (trial.throughput, trial.loss) == (answer["training_sequences_per_second"], answer["final_loss"])
    assert (trial.throughput_unit, trial.findings) == ("sequences/s", [])


def test_mlperf_clock_in_all_three_formats(data, expected):
    for folder, answer in expected["mlperf"].items():
        for name, run_s in answer["run_seconds"].items():
            reader = EventReader(MlPerf())
            lines = reader.lines((data / folder / name).read_bytes().decode())
            start, stop = (event for line in lines for event in reader.events(line) if event.clock)
            assert (stop.converged, stop.time - start.time) == (True, approx(run_s, abs=0.001))
