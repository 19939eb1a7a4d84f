import os

from tests.trial.probe.running import compiling_once


def on_the_gpu(cache):
    """Returns the variables that give JAX one card, a share of its memory, and the same bits at every run."""
    return compiling_once(cache) | {
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Keras asks for a GPU before the scripts are forked.
        "JAX_PLATFORMS": "cuda,cpu",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "XLA_FLAGS": "--xla_gpu_deterministic_ops=true",
    }
