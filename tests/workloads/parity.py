"""A model's parameters, FLOPs and examples in one framework, found without computing its products.

Keras takes one backend for each process, so this is a program: `parity.py FRAMEWORK MODEL...`.
"""

import json
import math
import sys
import zlib
from contextlib import closing
from functools import cache, partial
from unittest.mock import patch

import numpy as np
from trainer import flags
from trainer.data.loading import load
from trainer.feed import Feed

STEPS = range(1, 7)


def describe(framework, model):
    options = flags.parse(["--framework", framework, "--model", model, "--batch-size", "2", "--seed", "1"])
    data = load(options)
    engine, task, weights = (in_pytorch if framework == "pytorch" else in_keras)(options, data)
    with closing(Feed(options, data, engine)) as feed:
        placed = list(feed.training(STEPS))
    described = {
        "parameters": sum(math.prod(weight.shape) for weight in weights),
        "examples": [
            [zlib.crc32(np.asarray(batch["inputs"]).astype("int64", "C")), samples]
            for batch, samples in placed
        ],
    }
    if count := {"pytorch": pytorch_flops, "jax": jax_flops}.get(framework):
        described |= {mode: count(task, placed[0][0], mode == "train") for mode in ("train", "inference")}
    return described


def in_pytorch(options, data):
    import torch
    from trainer.pytorch.engine import TorchEngine
    from trainer.pytorch.models import build_task

    # A detector chooses among its boxes, so it needs values.
    with torch.device("cpu" if options.spec.family == "detection" else "meta"):
        task = build_task(options, data)
    # PyTorch's LSTM has two biases that only ever appear as their sum.
    weights = [weight for name, weight in task.named_parameters() if "bias_hh" not in name]
    return TorchEngine(options), task, [weight for weight in weights if weight.requires_grad]


def in_keras(options, data):
    import keras
    from trainer.keras3.setup import build_model

    if options.framework == "jax":
        from trainer.keras3.jax_engine import JaxEngine as Engine
    else:
        from trainer.keras3.tensorflow_engine import TensorFlowEngine as Engine
    engine = Engine(options)
    with keras.StatelessScope(initialize_variables=False):
        engine._model = task = build_model(options, data)
    keras.src.backend.common.global_state.set_global_attribute("uninitialized_variables", [])
    return engine, task, task.trainable_variables


def pytorch_flops(task, batch, training):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_any_only, tree_map_only
    from torch.utils.flop_counter import FlopCounterMode, flop_registry

    class WithoutProducts(TorchDispatchMode):
        """Whatever meets a tensor without values has none either. Other products give zeros."""

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            has_values = not tree_any_only(torch.Tensor, lambda tensor: tensor.is_meta, args)
            if has_values and operation.overloadpacket not in flop_registry:
                return operation(*args, **kwargs or {})
            result = operation(*tree_map_only(torch.Tensor, lambda t: t.to("meta"), args), **kwargs or {})
            zeros = partial(torch.zeros_like, device="cpu")
            return tree_map_only(torch.Tensor, zeros, result) if has_values else result

    # The labels keep their values, since they decide how much of an adaptive softmax runs.
    device = next(task.parameters()).device
    batch = {name: tensor if name == "labels" else tensor.to(device) for name, tensor in batch.items()}
    no_autocast = patch.multiple(
        torch, is_autocast_enabled=lambda _: False, get_autocast_dtype=lambda _: None
    )
    with (
        no_autocast,
        WithoutProducts(),
        FlopCounterMode(display=False) as counter,
        torch.set_grad_enabled(training),
    ):
        task.train()(batch).backward() if training else task.eval().infer(batch)
    return counter.get_total_flops()


def jax_flops(task, batch, training):
    import jax
    import keras
    from jax.interpreters.partial_eval import dce_jaxpr

    def run(trainable, fixed):
        variables = task.trainable_variables + task.non_trainable_variables
        with keras.StatelessScope(list(zip(variables, trainable + fixed, strict=True))):
            return (task.batch_loss if training else task.infer)(batch | task.first_memory(2))

    shapes = [
        [jax.ShapeDtypeStruct(variable.shape, variable.dtype) for variable in group]
        for group in (task.trainable_variables, task.non_trainable_variables)
    ]
    traced = jax.make_jaxpr(jax.value_and_grad(run) if training else run)(*shapes)
    # As the compiler does, this drops the work that no result needs.
    program, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.jaxpr.outvars), instantiate=True)
    return program_flops(program, evaluator(program, traced.consts))


def program_flops(program, value_of=None):
    """Of the products and convolutions. XLA's own count takes each loop's body once."""
    from jax.extend.core import jaxprs_in_params

    total = 0
    for equation in program.eqns:
        name, params = equation.primitive.name, equation.params
        if name in ("dot_general", "conv_general_dilated"):
            left, right, out = (variable.aval.shape for variable in (*equation.invars, *equation.outvars))
            axes = params["dimension_numbers"]
            if name == "dot_general":
                total += 2 * math.prod(out) * math.prod(left[axis] for axis in axes[0][0])
                continue
            # A gradient is written as a convolution over added zeros, which no kernel multiplies.
            sides = (left, axes.lhs_spec), (out, axes.out_spec)
            places = min(math.prod(shape[axis] for axis in spec[2:]) for shape, spec in sides)
            total += 2 * out[axes.out_spec[0]] * places * math.prod(right)
        elif inner := sum(map(program_flops, jaxprs_in_params(params))):
            total += inner * (
                count_rounds(equation, value_of) if name == "while" else params.get("length", 1)
            )
    return total


def evaluator(program, constants, arguments=()):
    """A function that works out one variable of a program, and only what that needs. Arguments are thunks."""
    known = dict(zip(program.constvars, constants, strict=True))
    given = dict(zip(program.invars, arguments, strict=False))
    sources = {variable: equation for equation in program.eqns for variable in equation.outvars}

    def value_of(variable):
        if hasattr(variable, "val"):
            return variable.val
        if variable in given:
            return given[variable]()
        if variable not in known:
            source = sources[variable]
            results = source.primitive.bind(*map(value_of, source.invars), **source.params)
            results = results if source.primitive.multiple_results else [results]
            known.update(zip(source.outvars, results, strict=True))
        return known[variable]

    return value_of


def count_rounds(loop, value_of):
    """Of a while loop whose end depends on the batch, and not on the weights."""

    def call(closed, arguments):
        inner = evaluator(closed.jaxpr, closed.consts, arguments)
        return [cache(partial(inner, variable)) for variable in closed.jaxpr.outvars]

    inputs = [partial(value_of, variable) for variable in loop.invars]
    first = loop.params["cond_nconsts"]
    second = first + loop.params["body_nconsts"]
    carried, rounds = inputs[second:], 0
    while call(loop.params["cond_jaxpr"], inputs[:first] + carried)[0]():
        carried, rounds = call(loop.params["body_jaxpr"], inputs[first:second] + carried), rounds + 1
    return rounds


if __name__ == "__main__":
    framework, *models = sys.argv[1:]
    if framework == "jax":
        sys.modules["tensorflow"] = None  # Keras would spend seconds on importing it.
    print(json.dumps({model: describe(framework, model) for model in models}))
