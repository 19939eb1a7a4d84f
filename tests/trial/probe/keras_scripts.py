"""Keras scripts that know nothing of the probe, on KERAS_BACKEND. `in_turn.py` says how they are run."""

import contextlib
import sys
import tempfile
import time

import keras
import numpy as np
from in_turn import main, script, told

BATCH = 8
told["samples_per_step"] = BATCH


def rows(count):
    random = np.random.default_rng(count)
    return random.normal(size=(count, 16)).astype("float32"), random.normal(size=(count, 4)).astype("float32")


def compiled(inputs, layers, kind=keras.Model, micro_batches=None, **options):
    keras.utils.set_random_seed(0)
    outputs = inputs
    for layer in layers():
        outputs = layer(outputs)
    optimizer = keras.optimizers.SGD(0.01, gradient_accumulation_steps=micro_batches)
    (model := kind(inputs, outputs)).compile(optimizer, "mse", **options)
    return model


def mlp(**options):
    return compiled(
        keras.Input([16]), lambda: [keras.layers.Dense(32, "relu"), keras.layers.Dense(4)], **options
    )


def fit(model, *data, steps, callbacks=(), **options):
    """Times the last epoch. Its losses are each epoch's mean."""
    moments_s = []
    timer = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: moments_s.append(time.perf_counter()),
        on_epoch_end=lambda *_: moments_s.append(time.perf_counter()),
    )
    history = model.fit(*data, epochs=2, verbose=0, callbacks=[timer, *callbacks], **options).history
    told.update(steps=2 * steps, losses=history["loss"], step_s=(moments_s[-1] - moments_s[-2]) / steps)


@script
def plain():
    with tempfile.TemporaryDirectory() as folder:
        saver = keras.callbacks.ModelCheckpoint(f"{folder}/model.keras")
        fit(mlp(), *rows(12 * BATCH), batch_size=BATCH, steps=12, callbacks=[saver], shuffle=False)


@script
def validates_and_has_a_partial_batch():
    fit(mlp(), *rows(5 * BATCH + 3), batch_size=BATCH, steps=6, validation_data=rows(20), shuffle=False)


@script
def several_steps_in_an_execution():
    fit(mlp(steps_per_execution=3), *rows(14 * BATCH), batch_size=BATCH, steps=14, shuffle=False)


@script
def accumulates():
    fit(mlp(micro_batches=4), *rows(6 * BATCH), batch_size=BATCH // 4, steps=6, shuffle=False)


@script
def accumulates_across_executions():
    model = mlp(micro_batches=4, steps_per_execution=6)
    fit(model, *rows(12 * BATCH), batch_size=BATCH // 4, steps=12, shuffle=False)


@script
def from_a_generator():
    fit(mlp(), (rows(BATCH) for _ in range(1000)), steps_per_epoch=6, steps=6, shuffle=False)


@script
def from_a_py_dataset():
    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 6

        def __getitem__(self, place):
            return rows(BATCH)

    fit(mlp(), Batches(), steps=6)


@script
def from_tf_data():
    import tensorflow as tf

    fit(mlp(), tf.data.Dataset.from_tensor_slices(rows(6 * BATCH)).batch(BATCH), steps=6, shuffle=False)


@script
def with_its_own_step():
    class Own(keras.Model):
        def train_step(self, *args):
            return super().train_step(*args)

    fit(mlp(kind=Own), *rows(6 * BATCH), batch_size=BATCH, steps=6, shuffle=False)


@script
def batch_by_batch():
    """Each row has 10 token ids, of which the last 4 pad two rows."""
    ids, layers = np.arange(1, 1 + BATCH * 10, dtype="int32").reshape(BATCH, 10), keras.layers
    ids[:2, 6:] = 0
    model = compiled(
        keras.Input([10], dtype="int32"),
        lambda: [
            layers.Embedding(100, 6),
            layers.EinsumDense("abc,cd->abd", (10, 5)),
            layers.Conv1D(4, 3),
            layers.GlobalAveragePooling1D(),
        ],
    )
    told["losses"] = [float(model.train_on_batch(ids, rows(BATCH)[1])) for _ in range(12)]
    told.update(steps=12, tokens_per_step=BATCH * 10 - 8)


@script
def attends():
    """A graph of TensorFlow's also has the gradients for this model's input, and never runs them."""
    attention, flatten = keras.layers.MultiHeadAttention(2, 4, output_shape=2), keras.layers.Flatten()
    model = compiled(keras.Input([2, 8]), lambda: [lambda x: attention(x, x), flatten])
    x, y = rows(6 * BATCH)
    fit(model, x.reshape(-1, 2, 8), y, batch_size=BATCH, steps=6, shuffle=False)


@script
def endless():
    model = mlp()
    try:
        model.fit(*rows(3 * BATCH), batch_size=BATCH, epochs=10**9, verbose=0)
    finally:
        told["saved"] = model.get_weights()[0].shape


@script
def predicts():
    model = mlp()
    model.predict(rows(8 * BATCH)[0], batch_size=BATCH, verbose=0)
    for _ in range(4):
        model.predict_on_batch(rows(BATCH)[0])
    told["steps"] = 12


@script
def fits_and_validates():
    data = rows(4 * BATCH)
    mlp().fit(*data, batch_size=BATCH, epochs=3, validation_data=data, verbose=0)


@script
def calls_its_model():
    model = mlp()
    for _ in range(12):
        model(rows(BATCH)[0])
    told["steps"] = 12


if __name__ == "__main__":
    if len(sys.argv) > 2:  # Keras imports TensorFlow on any backend, which would take each fork seconds.
        with contextlib.suppress(ImportError):
            import tensorflow  # noqa: F401
    main()
