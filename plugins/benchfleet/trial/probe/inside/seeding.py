"""The seeds of a learning run, and fixing Python's and NumPy's random numbers by them."""

from __future__ import annotations

import os
import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .recorder import Recorder


def seed_of(*key: Any) -> int:
    """Returns a seed that follows from the key alone, in any process."""
    return zlib.crc32(repr(key).encode())


def seed_python(recorder: Recorder) -> None:
    """Seeds Python, NumPy and Keras's layers, for a script that doesn't."""
    seed = seed_of(recorder.options["learning_seed"], os.environ.get("RANK"))
    random.seed(seed)
    os.register_at_fork(after_in_child=lambda: random.seed(seed))  # Python seeds a forked child afresh.

    def seed_numpy(module: Any) -> None:
        module.seed(seed)
        # A generator that is made with no seed, as by `default_rng()`, gets one from this function.
        module.bit_generator.randbits = random.Random(seed).getrandbits

    def seed_keras(module: Any) -> None:
        module.python_random = random.Random(seed)  # Its layers would share Python's with the script.

    recorder.after_import("numpy.random", seed_numpy, "learning")
    recorder.after_import("keras.src.random.seed_generator", seed_keras, "learning")


@contextmanager
def keeping_python_state() -> Iterator[None]:
    """Returns a context after which Python's and NumPy's random numbers go on as if it had drawn none."""
    numpy_random = sys.modules.get("numpy.random")
    state, numpy_state = random.getstate(), numpy_random and numpy_random.get_state()
    try:
        yield
    finally:
        random.setstate(state)
        if numpy_random:
            numpy_random.set_state(numpy_state)


def reseed_python(seed: int) -> None:
    """Seeds Python's and NumPy's global generators."""
    random.seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed)
