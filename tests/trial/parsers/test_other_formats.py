import pytest

from tests.quality.verdicts import codes

DLL = "DLL 2021-01-05 10:00:00.123456 - "
TF_CNN = (
    "Mode:        forward only\nBatch size:  8 global\nRunning warm up\nDone warm up\n"
    "10\timages/sec: 90.0 +/- 0.0 (jitter = 0.0)\t0.000\t0.000\t0.010\ntotal images/sec: 88.50\n"
)


def test_tf_cnn_benchmarks_inference(measure):
    trial = measure("tf_cnn_benchmarks", TF_CNN)
    assert [phase.phase for phase in trial.phases] == ["setup", "warmup", "inference", "teardown"]
    assert (trial.throughput, trial.samples, trial.loss, trial.accuracy) == (88.5, 80, None, None)


@pytest.mark.parametrize(
    ("batches", "log", "samples"),
    [(10, TF_CNN, 80), (15, TF_CNN, 120), (15, TF_CNN.partition("total")[0], 80)],
    ids=["all printed", "five unprinted", "cut short"],
)
def test_tf_cnn_benchmarks_counts_the_steps_after_the_last_that_it_prints(measure, batches, log, samples):
    assert measure("tf_cnn_benchmarks", f"Num batches: {batches}\n{log}").samples == samples


def test_tf_cnn_benchmarks_run_twice(measure):
    assert codes(measure("tf_cnn_benchmarks", TF_CNN * 2)) == {"job_restarted"}


def window(rate, start):
    return f"TimeHistory: 9.0 seconds, {rate} examples/second between steps {start} and {start + 100}\n"


def validated_epoch(steps):
    return f"{steps}/{steps} - 99s - loss: 1.0 - val_loss: 1.0\n"


@pytest.mark.parametrize(
    ("log", "throughput", "found"),
    [
        (window(10, 0), None, set()),
        (window(10, 0) * 2 + window(300, 100) * 2, 300, set()),
        (window(10, 0) + validated_epoch(150) + window(50, 100) + window(300, 200), 300, set()),
        (window(10, 0) + validated_epoch(100) + window(200, 100) + window(300, 200), 250, set()),
        (window(10, 0) + window(200, 100) + window(10, 0) + window(300, 100), 300, {"job_restarted"}),
    ],
    ids=["one window", "two ranks", "validation in a window", "validation between windows", "restarted"],
)
def test_official_models_windows_are_of_training_alone(measure, log, throughput, found):
    trial = measure("tf_official", log + "Run stats:")
    assert (trial.throughput, codes(trial)) == (throughput, found)


def test_official_models_older_windows_include_a_validation_that_ends_at_their_start(measure):
    def older(step, rate):
        return f"BenchmarkMetric: {{'global step':{step}, 'time_taken': 1.0,'examples_per_second': {rate}}}\n"

    log = (
        f"Epoch 1/2\n{older(100, 10)}{older(200, 400)}{validated_epoch(200)}"
        f"Epoch 2/2\n{older(300, 50)}{older(400, 500)}{validated_epoch(200)}"
        "9/9 - 1s - loss: 3.0 - sparse_categorical_accuracy: 0.2500\nRun stats:\n"
        "{'accuracy_top_1': 0.25, 'eval_loss': 3.0, 'loss': 2.0, 'training_accuracy_top_1': 0.5, "
        "'step_timestamp_log': [], 'avg_exp_per_second': 32.1}\n"
    )
    trial = measure("tf_official", log)
    assert (trial.throughput, trial.loss, trial.accuracy, codes(trial)) == (450, 2, 0.25, set())


def test_plain_dllogger_leaves_out_warm_up_and_validation(measure):
    steps = (
        f"{DLL}PARAMETER throughput : 1 \n"
        f"{DLL}(0, 1) train.loss : 7.0  train.compute_ips : 99 img/s train.total_ips : 10 img/s\n"
        f"{DLL}(0, 2) train.loss : 6.5  train.compute_ips : 999 img/s train.total_ips : 800 img/s\n"
        f"{DLL}Epoch: 0  val.top1 : 12.5 % val.total_ips : 3000 img/s\n"
    )
    trial = measure("dllogger", steps)
    assert (trial.throughput, trial.throughput_unit) == (800, "img/s")
    assert [(epoch.epoch, epoch.loss, epoch.accuracy) for epoch in trial.epochs] == [(0, 6.5, 12.5)]
    summary = f"{DLL}() best_train_throughput : 900  mean_train_throughput : 790.5  eval_throughput : 3000 \n"
    assert measure("dllogger", steps + summary + f"{DLL} eval_throughput : 3100").throughput == 790.5


def test_dllogger_with_the_same_keys_for_training_and_validation(measure):
    training = f"{DLL}Epoch: 0 Iteration: 9  loss : 2.0  accuracy : 0.99  throughput : 100 \n"
    validation = f"{DLL}Epoch: 0 Validation Iteration: 9  loss : 3.0  accuracy : 0.5  throughput : 900 \n"
    trial = measure("dllogger", training * 2 + validation * 2, target=0.9)
    assert (trial.throughput, trial.loss, trial.accuracy, trial.converged) == (100, 2, 0.5, False)


def test_dllogger_inference_takes_its_unit_from_metadata(measure):
    trial = measure(
        "dllogger",
        'DLLL {"type": "METADATA", "metric": "eval_throughput", "metadata": {"unit": "tokens/s"}}\n'
        'DLLL {"timestamp": "5.0", "type": "LOG", "step": [], "data": {"eval_throughput": 42.0}}',
    )
    assert (trial.throughput, trial.throughput_unit) == (42, "tokens/s")


def test_mlperf_ignores_other_ranks_and_what_follows_run_stop(measure):
    trial = measure(
        "mlperf",
        '0: :::MLL 10.0 run_start: {"value": null}\n1: :::MLL 9.0 init_start: {"value": null}\r'
        '1: :::MLL 10.5 run_start: {"value": null}\n'
        ':::MLL 11.0 seed: {"val:::MLL 12.0 eval_accuracy: {"value": 0.1, "metadata": {"epoch_num": 2}}\n'
        '1: :::MLL 20.0 run_stop: {"value": null, "metadata": {"status": "success"}}\n'
        ':::MLL 25.0 eval_accuracy: {"value": 0.9, "metadata": {"epoch_num": 3}}',
    )
    assert (trial.time_to_target_s, trial.accuracy, codes(trial)) == (3, 0.1, set())


def test_mlperf_times_the_attempt_that_ended(measure):
    entries = (("10", "run_start"), ("90", "init_start"), ("99", "run_start"), ("150", "run_stop"))
    trial = measure("mlperf", "\n".join(f':::MLL {time} {key}: {{"value": null}}' for time, key in entries))
    assert (trial.time_to_target_s, codes(trial)) == (1, {"job_restarted"})


@pytest.mark.parametrize(("accuracy", "converged"), [(0.2, False), (0.22, True)])
def test_a_run_stop_without_an_outcome_is_judged_by_the_target(measure, accuracy, converged):
    entries = (
        "run_start",
        f'eval_accuracy: {{"epoch": 1, "value": {accuracy}}}',
        "eval_target: 0.212",
        "run_stop",
    )
    log = "\n".join(f":::MLPv0.5.0 ssd 1.5 (train.py:1) {entry}" for entry in entries)
    assert measure("mlperf", log).converged is converged
