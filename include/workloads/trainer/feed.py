"""Which examples each step gets, and how they reach the device."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from trainer.data.decoding import DecoderPool
from trainer.data.examples import Array, Batch, Data, Examples, count_samples
from trainer.engine import Engine
from trainer.options import Options


class Feed:
    def __init__(self, options: Options, data: Data, engine: Engine) -> None:
        self.data = data
        self._options, self._engine = options, engine
        self._pass_steps = len(data.train) // options.global_batch_size
        self._pass_number, self._pass_order = 0, self._order(0)
        workers = options.workers * options.replicas // engine.processes
        self._decoders = DecoderPool(data, workers) if data.train.in_files else None
        # Made-up batches stay on the device, so that they measure the model and no input pipeline.
        is_made_up = options.data in ("synthetic", "generated")
        self._resident = list(self._load(range(1, self._pass_steps + 1))) if is_made_up else []

    def training(self, steps: range) -> Iterator[tuple[Any, int]]:
        """This process's batch of each step, on the device, with its number of samples."""
        if self._resident:
            return (self._resident[(step - 1) % len(self._resident)] for step in steps)
        return self._load(steps)

    def held_out(self) -> Iterator[tuple[Batch, int]]:
        """This process's batches, padded to one shape, each with its number of real examples."""
        shares = self._held_out_shares()
        batches = self._batches(
            self.data.held_out, ((share % len(self.data.held_out), 0) for share in shares)
        )
        return zip(batches, (int((share < len(self.data.held_out)).sum()) for share in shares), strict=True)

    def first_held_out(self) -> Batch:
        return self.data.held_out.batch(self._held_out_shares()[0] % len(self.data.held_out), 0)

    def close(self) -> None:
        if self._decoders:
            self._decoders.close()

    def _held_out_shares(self) -> Array:
        size = self._options.eval_batch_size * self._options.replicas
        steps = -(-len(self.data.held_out) // size)
        rows = np.arange(steps * size)
        return self._share(rows.reshape(size, steps).T if self.data.contiguous else rows.reshape(steps, size))

    def _order(self, pass_number: int) -> Array:
        """Indices by step. A last, partial batch is left out: its shape would be compiled on the clock."""
        steps, size = self._pass_steps, self._options.global_batch_size
        if self.data.contiguous:
            return self._share(np.arange(steps * size).reshape(size, steps).T)
        shuffled = np.random.default_rng([self._options.seed, pass_number]).permutation(len(self.data.train))
        return self._share(shuffled[: steps * size].reshape(steps, size))

    def _share(self, indices: Array) -> Array:
        return np.split(indices, self._engine.processes, axis=1)[self._engine.rank]

    def _request(self, step: int) -> tuple[Array, int]:
        pass_number, position = divmod(step - 1, self._pass_steps)
        if pass_number != self._pass_number:
            self._pass_number, self._pass_order = pass_number, self._order(pass_number)
        return self._pass_order[position], self._options.seed << 32 | step

    def _load(self, steps: range) -> Iterator[tuple[Any, int]]:
        for batch in self._batches(self.data.train, map(self._request, steps)):
            yield self._engine.place(batch), count_samples(batch)

    def _batches(self, examples: Examples, requests: Iterator[tuple[Array, int]]) -> Iterator[Batch]:
        if self._decoders:
            return self._decoders.batches(examples is self.data.train, requests)
        return (examples.batch(indices, seed) for indices, seed in requests)
