"""JAX scripts that know nothing of the probe. `in_turn.py` says how they are run."""

import copy
import functools
import inspect
import pickle
import time

import jax
import jax.numpy as jnp
import numpy as np
from in_turn import main, script, told

BATCH, STEPS = 8, 12
told["samples_per_step"] = BATCH


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32") / 4


def mlp():
    """Its first matrix has the shape of a batch."""
    return {"first": random(BATCH, 16).T, "second": random(BATCH, 4), "third": random(4, 4)}


def forward(weights, x):
    return jnp.tanh(jnp.tanh(x @ weights["first"]) @ weights["second"]) @ weights["third"]


def error(weights, x, y):
    return jnp.mean((forward(weights, x) - y) ** 2)


def descend(weights, gradients):
    return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, weights, gradients)


def sgd(weights, *batch, loss_of=error):
    told["traces"] = told.get("traces", 0) + 1
    loss, gradients = jax.value_and_grad(loss_of)(weights, *batch)
    return descend(weights, gradients), loss


def rows(*leading):
    return random(*leading, 16), random(*leading, 4)


def train(step, weights, *batch, calls=STEPS, steps_per_call=1):
    """Times all but the first three calls, and waits for the device only before and after them."""
    losses = []
    for call in range(calls):
        weights, loss = step(weights, *batch)
        losses.append(loss)
        if call == 2:
            jax.block_until_ready(weights)
            began_s = time.perf_counter()
    jax.block_until_ready(weights)
    told["step_s"] = (time.perf_counter() - began_s) / (calls - 3) / steps_per_call
    told.update(
        steps=calls * steps_per_call, losses=[float(np.mean(loss)) for loss in losses if loss is not None]
    )


@script
def plain():
    train(jax.jit(sgd, donate_argnums=0), jax.device_put(mlp()), *rows(BATCH))


@script
def donates_all_that_it_returns():
    step = jax.jit(lambda *args: (sgd(*args)[0], None), donate_argnums=0)
    train(step, jax.device_put(mlp()), *rows(BATCH))


@script
def updates_in_place():
    @jax.jit
    def step(references, *batch):
        weights, _ = sgd(jax.tree.map(lambda reference: reference[...], references), *batch)
        for name, reference in references.items():
            reference[...] = weights[name]

    references = jax.tree.map(jax.new_ref, jax.device_put(mlp()))
    train(lambda _, *batch: (None, step(references, *batch)), None, *rows(BATCH))


@script
def compiled_ahead():
    train(jax.jit(sgd).lower(mlp(), *rows(BATCH)).compile(), mlp(), *rows(BATCH))


@script
def updates_apart():
    differentiate, update = jax.jit(jax.value_and_grad(error)), jax.jit(descend, donate_argnums=0)

    def step(weights, *batch):
        loss, gradients = differentiate(weights, *batch)
        return update(weights, gradients), loss

    train(step, jax.device_put(mlp()), *rows(BATCH))


@script
def without_jit():
    train(sgd, mlp(), *rows(BATCH))


@script
def recomputes():
    train(jax.jit(functools.partial(sgd, loss_of=jax.checkpoint(error))), mlp(), *rows(BATCH))


@script
def maps_over_samples():
    def loss_of(weights, x, y):
        return jax.vmap(error, (None, 0, 0))(weights, x, y).mean()

    train(jax.jit(functools.partial(sgd, loss_of=loss_of)), mlp(), *rows(BATCH))


@script
def picks_its_batch():
    step = jax.jit(lambda weights, x, y, picked: sgd(weights, x[picked], y[picked]))
    train(step, mlp(), *rows(100), np.arange(BATCH))


@script
def draws_its_batch():
    def step(weights, x, y):
        picked = jax.random.randint(jax.random.key(0), [BATCH], 0, len(x))
        return sgd(weights, x[picked], y[picked])

    train(jax.jit(step), mlp(), *rows(100))


@script
def with_pmap():
    devices = jax.local_device_count()

    def step(weights, *batch):
        loss, gradients = jax.lax.pmean(jax.value_and_grad(error)(weights, *batch), "devices")
        return descend(weights, gradients), loss

    copies = jax.tree.map(lambda weight: np.stack([weight] * devices), mlp())
    train(jax.pmap(step, "devices"), copies, *rows(devices, BATCH // devices))


@script
def sharded():
    mesh = jax.sharding.Mesh(jax.devices(), "rows")
    batch = jax.device_put(rows(BATCH), jax.NamedSharding(mesh, jax.sharding.PartitionSpec("rows")))
    train(jax.jit(sgd), mlp(), *batch)


def scan_steps(weights, batches, body=lambda weights, batch: sgd(weights, *batch)):
    return jax.lax.scan(body, weights, batches)


@script
def scans_steps():
    train(jax.jit(scan_steps), mlp(), rows(3, BATCH), steps_per_call=3)


@script
def scans_steps_without_jit():
    train(scan_steps, mlp(), rows(3, BATCH), steps_per_call=3)


@script
def accumulates():
    def step(weights, batches):
        def add(total, batch):
            loss, gradients = jax.value_and_grad(error)(weights, *batch)
            return jax.tree.map(jnp.add, total, gradients), loss

        total, losses = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, weights), batches)
        return descend(weights, total), losses.mean()

    train(jax.jit(step), mlp(), rows(2, BATCH // 2))


def accumulate(differentiate, counts):
    """Each update has as many micro-batches as its count says."""
    weights, (x, y), told["losses"] = jax.device_put(mlp()), rows(BATCH), []
    for count in counts:
        parts = [differentiate(weights, x[n : n + 2], y[n : n + 2]) for n in range(0, 2 * count, 2)]
        loss, gradients = jax.tree.map(lambda *values: sum(values) / len(values), *parts)
        weights = descend(weights, gradients)
        told["losses"].append(float(loss))
    told.update(steps=len(counts), samples=[2 * count for count in counts])


@script
def accumulates_call_by_call():
    differentiate = jax.jit(lambda _, *args: jax.value_and_grad(error)(*args), static_argnums=0)
    accumulate(functools.partial(differentiate, "static"), [4] * STEPS)


@script
def accumulates_unevenly_without_jit():
    accumulate(jax.value_and_grad(error), [4, 4, 1] * 3)


@script
def never_updates():
    differentiate = jax.jit(jax.value_and_grad(error))
    train(lambda weights, *batch: (weights, differentiate(weights, *batch)[0]), mlp(), *rows(BATCH))


@script
def never_updates_or_ends():
    differentiate, weights = jax.jit(jax.value_and_grad(error)), mlp()
    while True:
        differentiate(weights, *rows(BATCH))


def alternate(samples, learns_from_them):
    """Runs its model four times before every fourth step."""
    run, step, weights = jax.jit(forward), jax.jit(sgd), mlp()
    for _ in range(STEPS // 4):
        results = np.concatenate([run(weights, rows(samples)[0]) for _ in range(4)])
        x, y = rows(4, BATCH)
        for batch in zip(x, results[: 4 * BATCH].reshape(y.shape) if learns_from_them else y, strict=True):
            weights, _ = step(weights, *batch)


@script
def learns_from_large_rollouts():
    alternate(32, learns_from_them=True)


@script
def acts_on_a_few_samples():
    alternate(2, learns_from_them=False)


@script
def evaluates_first():
    alternate(32, learns_from_them=False)


@script
def evaluates_with_the_same_function():
    @functools.partial(jax.jit, static_argnames="trains")
    def run(weights, *batch, trains):
        return sgd(weights, *batch) if trains else error(weights, *batch)

    calls = iter(range(STEPS))

    def step(weights, *batch):
        if next(calls) % 4 == 0:
            run(weights, *rows(50), trains=False)
        return run(weights, *batch, trains=True)

    train(step, mlp(), *rows(BATCH))


@script
def adversarial():
    def fooling(maker, judge, x, y):
        return error(judge, jnp.tanh(x @ maker[0]) @ maker[1], y)

    judges, makes = jax.jit(sgd), jax.jit(functools.partial(sgd, loss_of=fooling))

    def step(both, *batch):
        judge, _ = judges(both[0], *batch)
        return (judge, makes(both[1], judge, *batch)[0]), None

    train(step, (mlp(), [random(16, 5), random(5, 16)]), *rows(BATCH))


@script
def language_model():
    """Only an adapter is trained. Each row has ten ids for the model, of which the last four pad two rows."""
    ids = np.arange(1, 1 + BATCH * 11).reshape(BATCH, 11)
    ids[:2, 6:] = 0

    def loss_of(adapter, frozen, batch):
        hidden = frozen["words"][batch["ids"][:, :-1]] + frozen["places"]
        query = (hidden @ adapter).reshape(BATCH, 10, 2, 8)
        hidden += jax.nn.dot_product_attention(query, query, query, is_causal=True).reshape(hidden.shape)
        scores = jax.nn.log_softmax(hidden @ frozen["words"].T)
        loss = -jnp.take_along_axis(scores, batch["ids"][:, 1:, None], 2).mean()
        return loss + 0.1 * jnp.mean(adapter**2), (loss, (scores.argmax(2) == batch["ids"][:, 1:]).mean())

    @jax.jit
    def step(adapter, frozen, batch):
        (total, others), gradients = jax.value_and_grad(loss_of, has_aux=True)(adapter, frozen, batch)
        return descend(adapter, gradients), (*others, total)

    def with_total(*args):
        adapter, (_, _, total) = step(*args)
        return adapter, total

    train(with_total, random(16, 16), {"words": random(100, 16), "places": random(10, 16)}, {"ids": ids})
    told["tokens_per_step"] = BATCH * 10 - 8


@script
def recurrent_and_time_first():
    def loss_of(weights, x):
        def cell(state, inputs):
            return jnp.tanh(state @ weights[0] + inputs @ weights[1]), None

        return jnp.mean(jax.lax.scan(cell, jnp.zeros((x.shape[1], 4)), x)[0] ** 2)

    train(jax.jit(functools.partial(sgd, loss_of=loss_of)), [random(4, 4), random(6, 4)], random(5, BATCH, 6))


@script
def convolves():
    def loss_of(kernels, x):
        for kernel in kernels:
            x = jnp.tanh(jax.lax.conv(x, kernel, (2, 2), "VALID"))
        return jnp.mean(x**2)

    kernels = [random(4, 3, 3, 3), random(5, 4, 3, 3)]
    train(jax.jit(functools.partial(sgd, loss_of=loss_of)), kernels, random(BATCH, 3, 15, 15))


@script
def loops_as_long_as_needed():
    def step(weights, x, y):
        x = jax.lax.while_loop(lambda x: abs(x).max() > 0.1, lambda x: x @ jnp.eye(16) / 2, x)
        return sgd(weights, x, y)

    train(jax.jit(step), mlp(), *rows(BATCH))


@script
def uses_the_whole_interface():
    import cloudpickle

    class Trainer:
        @functools.partial(jax.jit, static_argnums=0)
        def step(self, *args):
            return sgd(*args)

    jitted, arguments = jax.jit(error), (mlp(), *rows(BATCH))
    pickled = cloudpickle.dumps([jitted, jax.jit, jax.grad])
    told["interface"] = [
        b"benchfleet" in pickled,
        float(pickle.loads(pickled)[0](*arguments)),
        float(copy.deepcopy(jitted)(*arguments)),
        isinstance(jitted, (jax.stages.Wrapped)) and isinstance(jitted, type(jax.nn.sigmoid)),
        [jitted.__name__, Trainer.step.__name__, str(inspect.signature(jitted))],
        [str(jitted.eval_shape(*arguments)), str(jitted.trace(*arguments).jaxpr), jitted.clear_cache()],
        jax.vmap(jitted, (None, 0, 0))(*arguments).tolist(),
        float(jax.jit(static_argnums=1)(lambda x, power: x**power)(2.0, 3)),
    ]
    train(Trainer().step, *arguments)


@script
def never_waits():
    """Its steps are long for the device, and it ends while most are still to be done."""
    width = 700 if jax.default_backend() == "cpu" else 8192
    weights, x = [jnp.eye(width)] * 3, jnp.ones((width // 2, width))

    def loss_of(weights, x):
        return jnp.mean(functools.reduce(lambda x, weight: jnp.tanh(x @ weight), weights, x) ** 2)

    train(step := jax.jit(functools.partial(sgd, loss_of=loss_of)), weights, x)
    for _ in range(STEPS):
        weights, _ = step(weights, x)
    told.update(steps=2 * STEPS, samples_per_step=len(x))


@script
def endless():
    step, weights, told["steps"] = jax.jit(sgd, donate_argnums=0), jax.device_put(mlp()), 0
    try:
        while True:
            weights, _ = step(weights, *rows(BATCH))
            told["steps"] += 1
    finally:
        told["saved"] = np.asarray(weights["first"]).shape


@script
def infers():
    run = jax.jit(forward)
    train(lambda weights, x: (weights, run(weights, x)), mlp(), rows(BATCH)[0])


@script
def generates():
    def next_ids(words, ids, _):
        return (words[ids].mean(1, keepdims=True) @ words[:16] @ words.T).argmax(2).repeat(5, 1), None

    run = jax.jit(lambda words, ids: jax.lax.scan(functools.partial(next_ids, words), ids, length=3)[0])
    train(lambda words, ids: (words, run(words, ids)), random(100, 16), np.ones((BATCH, 5), "int32"))


if __name__ == "__main__":
    main()
