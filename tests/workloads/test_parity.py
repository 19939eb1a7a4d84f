"""A model is the same in every framework, or comparing the frameworks on it would be unfair."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from trainer import main
from trainer.catalogue import MODELS

IN_KERAS = [name for name, spec in MODELS.items() if spec.in_keras]
BACKENDS = ["jax", pytest.param("tensorflow", marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def answer(tmp_path_factory):
    """Runs a program of this folder once with a framework, and returns the JSON that it prints."""
    env = {"KERAS_HOME": str(tmp_path_factory.mktemp("keras")), "CUDA_VISIBLE_DEVICES": ""}
    env["PYTHONPATH"] = str(Path(main.__file__).parents[1])

    @cache
    def run(program, framework, *arguments):
        command = [sys.executable, Path(__file__).with_name(program), *arguments]
        environment = os.environ | env | {"KERAS_BACKEND": framework}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.mark.parametrize("model", IN_KERAS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_pair_has_the_same_parameters_and_examples_at_full_size(answer, backend, model):
    pytorch, keras = (answer("parity.py", name, name, *IN_KERAS)[model] for name in ("pytorch", backend))
    assert keras["parameters"] == pytorch["parameters"]
    assert keras["examples"] == pytorch["examples"]
    assert len({checksum for checksum, _ in keras["examples"]}) > 1


@pytest.mark.parametrize("mode", ["train", "inference"])
@pytest.mark.parametrize("model", IN_KERAS)
def test_a_pair_has_the_same_flops_a_step_at_full_size(answer, model, mode):
    pytorch, keras = (answer("parity.py", name, name, *IN_KERAS)[model] for name in ("pytorch", "jax"))
    tolerance = 0 if MODELS[model].family == "images" else 0.05
    assert 0 < keras[mode] == pytest.approx(pytorch[mode], rel=tolerance)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """Pairs of sentences of unequal lengths, which also serve as running text."""
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("text") / "pairs.tsv"

    def sentence():
        return " ".join(f"w{number % 150}" for number in random.zipf(1.2, random.geometric(0.4)))

    path.write_text("".join(f"{sentence()}\t{sentence()}\n" for _ in range(120)))
    return path


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gnmt", "transformer-xl"])
@pytest.mark.parametrize(("backend", "replicas"), [("jax", 2), ("tensorflow", 1)])
def test_a_text_model_computes_the_same_from_the_same_weights(answer, text, backend, replicas, model):
    given = f"--model {model} --small --global-batch-size 4 --optimizer momentum --learning-rate 1"
    shared = [text.with_name(f"{model}.npz"), *given.split(), "--weight-decay=0.01", f"--data={text}"]
    pytorch = answer("lockstep.py", "pytorch", *shared, "--framework=pytorch")
    keras = answer("lockstep.py", backend, *shared, f"--framework={backend}", f"--cpu-replicas={replicas}")
    assert keras["losses"] == pytest.approx(pytorch["losses"], rel=1e-4)
    assert keras["predicted"] == pytorch["predicted"]
    np.testing.assert_allclose(keras["inferred"], pytorch["inferred"], rtol=1e-4)
