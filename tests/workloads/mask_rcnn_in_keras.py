"""Runs Keras's Mask R-CNN with PyTorch's weights. A process has one backend, so this is a script."""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np
from trainer.keras3.boxes import suppress
from trainer.keras3.mask_rcnn import MaskRcnn

given = pickle.loads(Path(sys.argv[1]).read_bytes())
keras.random.uniform = lambda shape, *_, **__: keras.ops.ones(shape)  # so the first candidates are sampled
model = MaskRcnn(given["options"], given["data"])
# Keras numbers the layers of each kind as they are made, which is in PyTorch's order.
for layer in model._flatten_layers():
    if kind := given["weights"].get(type(layer).__name__):
        number = layer.name.rpartition("_")[2]
        layer.set_weights(kind[int(number) if number.isdigit() else 0])
stem = model.pyramid.get_layer("conv2d").kernel

if keras.backend.backend() == "jax":
    import jax

    def loss_of(kernel, batch):
        with keras.StatelessScope([(stem, kernel)]):
            return model.batch_loss(batch)

    def loss_and_gradient(batch):
        return jax.value_and_grad(loss_of)(stem.value, batch)

    compiled = jax.jit
else:
    import tensorflow as tf

    def loss_and_gradient(batch):
        with tf.GradientTape() as tape:
            loss = model.batch_loss(batch)
        return loss, tape.gradient(loss, stem)

    compiled = tf.function(jit_compile=True)  # as on a GPU
    program = compiled(loss_and_gradient).experimental_get_compiler_ir(given["batch"])(stage="hlo")
    signature = program.partition("\n")[0]
    assert "u8[2,480,512,3]" in signature, "XLA takes the images for a constant, and would compile each step."

results = {"suppressed": compiled(lambda crowd: suppress(*crowd, 0.5, 300))(given["crowd"])}
results["detections"], results["masks"] = compiled(model.infer)(given["batch"])
results["loss"], results["gradient"] = compiled(loss_and_gradient)(given["batch"])
np.savez(sys.argv[2], **results)
