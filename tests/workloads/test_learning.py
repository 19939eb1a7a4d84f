"""Every workload learns, and infers."""

import pytest

slow = pytest.mark.slow
QUICK = "--small --warmup-steps 0 --epochs 2"
# The deep networks start with a rising loss, so they get more steps on fewer images.
DEEP = "--data digits --data-fraction 0.012 --batch-size 16 --steps 8"
LEARNING = {
    "lenet": "--steps 20",
    "ncf": "--steps 32",
    "lstm": "--steps 32",
    "gnmt": "--steps 20",
    "transformer-xl": "--steps 20",
    "ssd300": "--steps 8",
    "maskrcnn": "--steps 4 --batch-size 2",
    "alexnet": f"{DEEP} --optimizer adam --learning-rate 1e-4",
    "vgg16": f"{DEEP} --optimizer adam --learning-rate 1e-4",
    **dict.fromkeys(["resnet50", "resnet101", "resnet152", "inception3", "inception4"], DEEP),
}
FAST = ["lenet", "ncf", "lstm", "gnmt", "transformer-xl", "ssd300"]
PYTORCH_MODELS = [model if model in FAST else pytest.param(model, marks=slow) for model in LEARNING]


@pytest.mark.parametrize("model", PYTORCH_MODELS)
def test_loss_falls_in_pytorch(pytorch, model):
    first, last = pytorch(f"{model} {QUICK} {LEARNING[model]} --no-eval").epoch_losses
    assert last < 0.95 * first


@pytest.mark.parametrize("model", PYTORCH_MODELS)
def test_inference_counts_samples_and_reports_no_loss(pytorch, model):
    run = pytorch(f"{model} --small --mode inference --steps 2 --batch-size 2 --warmup-steps 1")
    per_example = {"gnmt": 8 + 8 + 1, "transformer-xl": 16}.get(model, 1)
    assert sum(run.values("samples")) == 4 * per_example
    assert run.values("phase") == ["setup", "warmup", "inference", "teardown"]
    assert run.values("loss") == run.values("accuracy") == []


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("model", ["lstm", "transformer-xl"])
def test_mixed_precision_differs_from_fp32_only_slightly(pytorch, model, precision):
    exact, mixed = (
        pytorch(f"{model} --small --precision {name}").epoch_losses for name in ("fp32", precision)
    )
    assert mixed != exact
    assert mixed == pytest.approx(exact, rel=0.02)


@slow
@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
@pytest.mark.parametrize("model", ["lenet", "ncf", "lstm", "alexnet", "resnet50"])
def test_loss_falls_in_keras(script, framework, model):
    first, last = script(framework, f"{model} {QUICK} {LEARNING[model]} --no-eval").epoch_losses
    assert last < 0.95 * first


@pytest.mark.parametrize("framework", ["jax", pytest.param("tensorflow", marks=slow)])
def test_keras_reads_held_out_digits(script, framework):
    run = script(framework, "lenet --data digits --epochs 3")
    assert run.values("accuracy")[-1] > 0.9
    assert sum(run.values("samples")) == 3 * 44 * 32


@slow
def test_ssd_finds_held_out_objects(pytorch):
    before, after = pytorch("ssd300 --small --steps 128 --eval-steps 1,128").values("accuracy")
    assert before < 0.1 < 0.3 < after
