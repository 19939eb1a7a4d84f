"""Control of a PyTorch job's random numbers in a learning run, so that two versions of it get the same ones.

One seed is not enough: a harmless change that draws one number more would shift all the later ones. So each
use has numbers of its own: the initial weights, the order of samples, each sample, and each call of a model.
"""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import torch
from torch.nn import functional
from torch.utils import data
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from ..recorder import patch
from ..seeding import keeping_python_state, reseed_python, seed_of
from .hooks import Handling
from .models import Job

_DRAWS = ("randint", "randperm", "rand", "randn", "multinomial")
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_DROPOUT_P_INDEX = 4  # Among the arguments of `scaled_dot_product_attention`.
_attention = functional.scaled_dot_product_attention
_manual_seed = torch.manual_seed


class Randomness:
    """The source of all the random numbers that PyTorch gives a job."""

    def __init__(self, job: Job) -> None:
        self._job, self._seed = job, job.recorder.options["learning_seed"]
        self._scripts_seed: int | None = None
        self._weights = 0
        self._calls: Counter[tuple[int, bool]] = Counter()
        self._reseeded_with: int | None = None
        self._streams: dict[int, torch.Tensor] = {}
        self._is_fetching = False
        _manual_seed(self._seed_for("start"))
        job.hook(self._script_seeds, "learning").patch(torch, "manual_seed")
        for name in _DRAWS:
            job.hook(functools.partial(self._draws, name), "learning").patch(torch, name)
        job.hook(self._epoch_begins, "learning").patch(data.RandomSampler, "__iter__")
        patch(_MapDatasetFetcher, "fetch", self._fetch)
        torch.nn.modules.module.register_module_parameter_registration_hook(self._weight_is_made)
        _replace_dropout()
        # Compiled code then draws the same numbers as eager code.
        job.recorder.after_import(
            "torch._inductor.config", lambda config: setattr(config, "fallback_random", True), "learning"
        )

    def call_begins(self) -> None:
        """Seeds a training call of a model by its step, and its place in that step."""
        kind = self._job.recorder.steps, torch.is_grad_enabled()
        self._calls[kind] += 1
        if not self._job.framework.is_capturing:
            _manual_seed(self._seed_for("call", kind, self._calls[kind]))

    def _seed_for(self, *use: Any) -> int:
        """Returns a use's seed. Ranks get the same one only if the script seeds them alike."""
        rank, ranks = self._job.framework.rank_and_count()
        of_rank = ("rank", rank) if self._scripts_seed is None else self._scripts_seed
        return seed_of(self._seed, of_rank if ranks > 1 else None, *use)

    def _script_seeds(self, seed: int) -> Handling:
        if self._job.recorder.steps:  # Seeding in the midst of training repeats its random numbers.
            self._streams, self._reseeded_with = {}, int(seed)
        else:
            self._scripts_seed = int(seed)
        yield

    def _weight_is_made(self, module: Any, name: str, weight: Any) -> None:
        """Seeds what initialises a weight by the count of weights so far, which no other draw changes."""
        if weight is not None and not (self._job.is_compiling or torch.nn.parameter.is_lazy(weight)):
            self._weights += weight.numel()
            _manual_seed(seed_of(self._seed, "weights", self._weights))

    def _draws(self, name: str, *_: Any, **__: Any) -> Handling:
        """Gives a function that the script calls itself a stream of its own, and another for evaluation."""
        job = self._job
        if self._is_fetching or job.is_in_model or job.is_in_backward or not job.is_watched():
            return
        use = name, torch.is_grad_enabled(), self._reseeded_with
        seed, generator = self._seed_for(*use), torch.default_generator
        outer_state = generator.get_state()
        generator.set_state(self._streams[seed]) if seed in self._streams else generator.manual_seed(seed)
        try:
            yield
        finally:
            self._streams[seed] = generator.get_state()
            generator.set_state(outer_state)

    def _epoch_begins(self, sampler: Any) -> Handling:
        """Seeds an epoch's order by the step that it begins at, so that a look at a batch changes nothing."""
        sampler.generator = torch.Generator().manual_seed(self._seed_for("order", self._job.recorder.steps))
        yield

    def _fetch(self, fetch: Any, fetcher: Any, indexes: Any) -> Any:
        """Returns a loader's batch, which is the same whichever worker makes it, or if none does."""
        dataset, was_fetching, self._is_fetching = fetcher.dataset, self._is_fetching, True
        is_by_sample = isinstance(dataset, data.Subset) or not hasattr(dataset, "__getitems__")
        fetcher.dataset = _SeededSamples(dataset, self._seed) if is_by_sample else dataset
        try:
            with keeping_python_state(), torch.random.fork_rng(devices=[]):
                _reseed_host(self._seed, indexes)
                return fetch(fetcher, indexes)
        finally:
            fetcher.dataset, self._is_fetching = dataset, was_fetching


class _SeededSamples:
    """A dataset whose augmentation of each sample follows from the sample's index."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self._dataset, self._seed = dataset, seed

    def __getitem__(self, index: Any) -> Any:
        _reseed_host(self._seed, index)
        return self._dataset[index]


def _reseed_host(*key: Any) -> None:
    reseed_python(seed := seed_of(*key))
    torch.default_generator.manual_seed(seed)


def _replace_dropout() -> None:
    """Makes dropout keep the same share of each value, where it kept that share of the values.

    Each kernel draws its masks in its own way, so they can't be shared. With a scale, the rate still counts.
    The replacements keep their own names, or the compiler's cache could hand them to a real run.
    """
    for name in _DROPOUTS:
        setattr(functional, name, _scaled_down)
    functional.scaled_dot_product_attention = _attention_scaled_down
    if operator := torch.jit._builtins._find_builtin(_attention):
        torch.jit._builtins._register_builtin(_attention_scaled_down, operator)


def _scaled_down(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    if not training or p == 0:
        return input
    return input.mul_(1 - p) if inplace else input * (1 - p)


def _attention_scaled_down(*args: Any, dropout_p: float = 0.0, **kwargs: Any) -> torch.Tensor:
    if len(args) > _DROPOUT_P_INDEX:
        dropout_p, args = (
            args[_DROPOUT_P_INDEX],
            (*args[:_DROPOUT_P_INDEX], 0.0, *args[_DROPOUT_P_INDEX + 1 :]),
        )
    return _scaled_down(_attention(*args, **kwargs), dropout_p)
