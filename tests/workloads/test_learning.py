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
    "llm-tiny": "--steps 20",
    "ssd300": "--steps 8",
    "ssd300-resnet34": "--steps 8",
    "maskrcnn": "--steps 4 --batch-size 2",
    "alexnet": f"{DEEP} --optimizer adam --learning-rate 1e-4",
    "vgg16": f"{DEEP} --steps 12 --optimizer adam --learning-rate 1e-4",
    **dict.fromkeys(["resnet50", "resnet101", "resnet152", "inception3", "inception4"], DEEP),
}
FAST = ["lenet", "ncf", "lstm", "gnmt", "transformer-xl", "llm-tiny", "ssd300"]
PYTORCH_MODELS = [model if model in FAST else pytest.param(model, marks=slow) for model in LEARNING]


@pytest.mark.parametrize("model", PYTORCH_MODELS)
def test_loss_falls_in_pytorch(pytorch, model):
    first, last = pytorch(f"{model} {QUICK} {LEARNING[model]} --no-eval").epoch_losses
    assert last < 0.95 * first


@pytest.mark.parametrize("model", PYTORCH_MODELS)
def test_inference_counts_samples_and_reports_no_loss(pytorch, model):
    run = pytorch(f"{model} --small --mode inference --steps 2 --batch-size 2 --warmup-steps 1")
    per_example = {"gnmt": 8 + 8 + 1, "transformer-xl": 16, "llm-tiny": 32}.get(model, 1)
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
@pytest.mark.parametrize("model", ["lenet", "ncf", "lstm", "gnmt", "transformer-xl", "alexnet", "resnet50"])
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


@slow
@pytest.mark.parametrize(
    ("model", "backbone", "theirs", "ours"),
    [
        ("ssd300", "vgg16", "features.28.weight", "network.backbone.extra.0.5.weight"),
        ("ssd300-resnet34", "resnet34", "layer3.5.conv2.weight", "stages.0.6.5.conv2.weight"),
        ("maskrcnn", "resnet50", "layer4.2.conv3.weight", "network.backbone.body.layer4.2.conv3.weight"),
    ],
)
def test_backbone_weights_reach_the_backbone_s_last_layer(tmp_path, model, backbone, theirs, ours):
    import torch
    import torchvision
    from trainer import flags
    from trainer.data.loading import load
    from trainer.pytorch.models import build_task

    weights, path = torchvision.models.get_model(backbone).state_dict(), tmp_path / "backbone.pt"
    torch.save(weights, path)
    options = flags.parse(["--framework=pytorch", f"--model={model}", f"--backbone-weights={path}"])
    assert torch.equal(build_task(options, load(options)).state_dict()[ours], weights[theirs])
