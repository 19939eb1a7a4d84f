"""Decode image files in worker processes, ahead of the step that needs them."""

import multiprocessing
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np

from trainer.data.examples import Array, Batch, Data

BATCHES_AHEAD = 3
_worker_data: Data


def _start_worker(data: Data) -> None:
    global _worker_data
    _worker_data = data


def _decode(training: bool, indices: Array, seed: int) -> Batch:
    return (_worker_data.train if training else _worker_data.held_out).batch(indices, seed)


class DecoderPool:
    """Workers share each batch, so the queue can start empty: no counted image is read off the clock."""

    def __init__(self, data: Data, workers: int) -> None:
        self._workers = workers
        # Forking a process that holds a GPU context is unsafe.
        context = multiprocessing.get_context("spawn")
        self._processes = ProcessPoolExecutor(workers, context, _start_worker, (data,))
        self._threads = ThreadPoolExecutor(BATCHES_AHEAD)
        # Workers start on demand, which would otherwise be during the first epoch.
        list(self._processes.map(abs, range(workers)))

    def batches(self, training: bool, requests: Iterator[tuple[Array, int]]) -> Iterator[Batch]:
        pending: deque[Future[Batch]] = deque()
        for indices, seed in requests:
            pending.append(self._threads.submit(self._assemble, training, indices, seed))
            if len(pending) > BATCHES_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._processes.shutdown(cancel_futures=True)

    def _assemble(self, training: bool, indices: Array, seed: int) -> Batch:
        shares = np.array_split(indices, min(self._workers, len(indices)))
        parts = list(self._processes.map(partial(_decode, training, seed=seed), shares))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
