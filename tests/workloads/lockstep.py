"""A few steps of a small text model without dropout: `lockstep.py WEIGHTS.npz FLAGS...`.

PyTorch writes its first weights to the file, and Keras starts from those.
"""

import json
import sys
from contextlib import closing
from unittest.mock import patch

import numpy as np
from trainer import flags, sizes
from trainer.data.loading import load
from trainer.feed import Feed


def start_pytorch(options, data, path):
    from trainer.pytorch.engine import TorchEngine

    engine, weights = TorchEngine(options), {}
    engine.build(data)
    for name, weight in engine._task.named_parameters():
        if "bias_hh" in name:  # Keras has one bias for each LSTM.
            weight.requires_grad_(False).zero_()
        else:
            is_kernel = weight.ndim == 2 and name != "embedding.weight"
            weights[name] = (weight.T if is_kernel else weight).detach().numpy()
    # Keras lists all the projections of an adaptive softmax before its tails.
    names = sorted(weights, key=lambda name: name.startswith("softmax.tail") and name.endswith("1.weight"))
    np.savez(path, *(weights[name] for name in names))
    return engine, lambda batch: engine._task.eval().infer(batch).detach()


def start_keras(options, data, path):
    from trainer.keras3 import setup

    def build_task(*arguments, build=setup.build_task):
        task = build(*arguments)
        for variable, value in zip(task.trainable_variables, np.load(path).values(), strict=True):
            variable.assign(value)
        return task

    def infer(batch):
        if options.framework == "jax":
            engine.inference_step(batch)
            return engine._outputs
        return engine._memory.through(engine._infer_all, batch)

    if options.framework == "jax":
        from trainer.keras3.jax_engine import JaxEngine as Engine
    else:
        from trainer.keras3.tensorflow_engine import TensorFlowEngine as Engine
    engine = Engine(options)
    with patch.object(setup, "build_task", build_task):
        engine.build(data)
    return engine, infer


def main(path, *arguments):
    sizes.GNMT_DROPOUT = sizes.XL_DROPOUT = 0.0
    options = flags.parse(list(arguments))
    data = load(options)
    engine, infer = (start_pytorch if options.framework == "pytorch" else start_keras)(options, data, path)
    losses = []
    with closing(Feed(options, data, engine)) as feed:
        batches = [batch for batch, _ in feed.training(range(1, 7))]
        inferred = np.asarray(infer(batches[0])).tolist()
        with engine.rolled_back():
            engine.train_step(batches[-1], options.learning_rate)
            engine.synchronise()
        for batch in batches:
            engine.train_step(batch, options.learning_rate)
            losses.append(engine.synchronise())
        predicted = [engine.predict(engine.place(batch)).tolist() for batch, _ in feed.held_out()]
    print(json.dumps({"inferred": inferred, "losses": losses, "predicted": predicted}))


if __name__ == "__main__":
    main(*sys.argv[1:])
