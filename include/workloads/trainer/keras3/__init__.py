"""The Keras 3 models, and the engines that run them on JAX and TensorFlow."""
