"""Keras does the same work as PyTorch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from trainer import flags, main
from trainer.data.loading import load

pytestmark = pytest.mark.slow
MODELS = ["lenet", "alexnet", "resnet50", "ncf", "lstm"]
DESCRIBE = """
import json, math, sys
import keras
from trainer import flags
from trainer.data.loading import load
from trainer.keras3.setup import build_model

for name in sys.argv[1:]:
    options = flags.parse(["--framework", "jax", "--model", name, "--batch-size", "1"])
    model = build_model(options, load(options))
    convolutions = [layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.Conv2D)]
    products = sum(math.prod((*layer.output.shape[1:3], *layer.kernel.shape)) for layer in convolutions)
    print(json.dumps([sum(math.prod(weight.shape) for weight in model.trainable_weights), products]))
"""


def describe_in_pytorch(name):
    import torch
    from trainer.pytorch.models import build_task

    options = flags.parse(["--framework", "pytorch", "--model", name, "--batch-size", "1"])
    data, products = load(options), []
    task = build_task(options, data).eval()
    for layer in task.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(
                lambda conv, _, out: products.append(out[0, 0].numel() * conv.weight.numel())
            )
    task.predict({"inputs": torch.from_numpy(data.train.batch(np.arange(1), 0)["inputs"])})
    # PyTorch's LSTM has two biases that only ever appear as their sum.
    parameters = sum(weight.numel() for name, weight in task.named_parameters() if "bias_hh" not in name)
    return [parameters, sum(products)]


def test_parameters_and_convolution_work_match_pytorch(tmp_path):
    output = subprocess.check_output(
        [sys.executable, "-c", DESCRIBE, *MODELS],
        cwd=Path(main.__file__).parents[1],
        env=os.environ | {"KERAS_BACKEND": "jax", "KERAS_HOME": str(tmp_path)},
    )
    assert list(map(json.loads, output.splitlines())) == list(map(describe_in_pytorch, MODELS))


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_saved_weights_give_the_same_accuracy_in_inference(script, framework):
    trained = script(framework, "lenet --data digits --save-weights lenet.weights.h5")
    loaded = script(framework, "lenet --data digits --mode inference --weights lenet.weights.h5")
    assert loaded.values("accuracy") == trained.values("accuracy")
    assert sum(loaded.values("samples")) == 44 * 32


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_the_learning_rate_schedule_reaches_the_loss_scaled_optimiser(script, framework):
    given = "lenet --small --precision fp16 --steps 32 --epochs 3 --weight-decay 1e-4"
    first, second, third = script(framework, f"{given} --lr-decay-epochs 1,1,1,1,1,1").epoch_losses
    assert second < 0.9 * first
    assert third == pytest.approx(second, rel=0.01)


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_a_missing_gpu_is_an_error(script, framework):
    run = script(framework, "lenet --gpus 1")
    assert (run.code, run.output) == (2, "")
    assert "sees 0 GPUs" in run.errors
