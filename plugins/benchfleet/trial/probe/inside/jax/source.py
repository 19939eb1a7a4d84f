"""Starting JAX's source, and the stand-ins that the job gets for its jitted and differentiated functions."""

from __future__ import annotations

import functools
import sys
from operator import getitem
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax import stages
from jax._src import api
from jax._src.core import trace_state_clean
from jax.tree_util import tree_flatten

from ..log import Unknowable
from ..recorder import Recorder, patch
from ..steps import CHECKPOINT
from .job import Call, Job

_SAVERS = {
    "orbax.checkpoint": ("Checkpointer.save", "AsyncCheckpointer.save"),
    "flax.serialization": ("msgpack_serialize",),
    "equinox": ("tree_serialise_leaves",),
}
jobs: list[Job] = []
"""This process's one job, which Keras's source needs too."""
_MOST_SIGNATURES = 1_000


def attach(recorder: Recorder) -> None:
    """Patches JAX so that the job's steps are reported. It starts no backend: many jobs only import JAX."""
    if not hasattr(stages, "Traced"):
        raise Unknowable("Its jitted functions have no `trace`.")
    jobs.append(job := Job(recorder))
    jax.monitoring.register_event_duration_secs_listener(job.note_duration)
    _watch_jit(job)
    _watch_gradients(job, "grad")
    _watch_gradients(job, "value_and_grad")
    _watch_compiling_ahead(job)
    for module, names in _SAVERS.items():
        recorder.after_import(module, functools.partial(_watch_checkpoints, recorder, names), "checkpoints")


def _watch_jit(job: Job) -> None:
    """Watches the job's jitted functions. Of JAX's own, only `pmap` and top-level loops can be steps."""
    jit = jax.jit

    @functools.wraps(jit)
    def jit_watched(*args: Any, **kwargs: Any) -> Any:
        caller, jitted = sys._getframe(1).f_globals.get("__name__", ""), jit(*args, **kwargs)
        is_loop = caller == "jax._src.dispatch" and jitted.__name__ in ("scan", "while")
        if caller.startswith("jax._src.") and not (is_loop or caller == "jax._src.pmap"):
            return jitted
        # Given only options, it has returned a decorator.
        return _Jitted(job, jitted) if hasattr(jitted, "trace") else functools.partial(jit_watched, **kwargs)

    jax.jit = api.jit = jit_watched


def _watch_gradients(job: Job, name: str) -> None:
    differentiate = getattr(jax, name)

    @functools.wraps(differentiate)
    def watched(fun: Any, argnums: Any = 0, has_aux: bool = False, *args: Any, **kwargs: Any) -> Any:
        function = differentiate(fun, argnums, has_aux, *args, **kwargs)
        return _Gradient(job, function, name != "grad", argnums, has_aux) if trace_state_clean() else function

    watched.__module__ = "jax"  # Pickle looks a function up by its name.
    setattr(jax, name, watched)


def _watch_compiling_ahead(job: Job) -> None:
    """Watches functions compiled ahead of time. Those have no jaxpr, so it is handed from stage to stage."""
    traces: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
    callers: WeakKeyDictionary[Any, _Caller] = WeakKeyDictionary()

    def lowers(lower: Any, traced: Any, /, *args: Any, **kwargs: Any) -> Any:
        lowered = lower(traced, *args, **kwargs)
        with job.recorder.log.guarding("steps"):
            traces[lowered._lowering] = traced  # `pmap` wraps this in a `Lowered` of its own.
        return lowered

    def compiles(compile_plainly: Any, lowered: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiled = compile_plainly(lowered, *args, **kwargs)
        with job.recorder.log.guarding("steps"):
            if traced := traces.get(lowered._lowering):
                callers[compiled] = _Caller(job, None, traced)
        return compiled

    def calls(call: Any, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (caller := callers.get(compiled)) is None or not trace_state_clean():
            return call(compiled, *args, **kwargs)
        return caller.make(functools.partial(call, compiled), args, kwargs)

    patch(stages.Traced, "lower", lowers)
    patch(stages.Lowered, "compile", compiles)
    patch(stages.Compiled, "__call__", calls)


def _watch_checkpoints(recorder: Recorder, names: tuple[str, ...], module: Any) -> None:
    for name in names:
        *classes, function = name.split(".")
        recorder.pause_at(functools.reduce(getattr, classes, module), function, CHECKPOINT)


class _StandIn:
    """A proxy that has a function's attributes and class, and is pickled as that function."""

    __slots__ = ("__dict__", "__weakref__", "_function", "_job")

    def __init__(self, job: Job, function: Any) -> None:
        self._job, self._function, self.__dict__ = job, function, function.__dict__

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._function)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return repr(self._function)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return getitem, ((self._function,), 0)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self


class _Jitted(_StandIn):
    """The stand-in for a jitted function, which reports each call that nothing traces."""

    __slots__ = ("_caller",)

    def __init__(self, job: Job, function: Any) -> None:
        super().__init__(job, function)
        self._caller = _Caller(job, function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not trace_state_clean():
            return self._function(*args, **kwargs)
        return self._caller.make(self._function, args, kwargs)


class _Gradient(_StandIn):
    """The stand-in for a function from `grad` or `value_and_grad`, which is a step if nothing traces it."""

    __slots__ = ("_has_aux", "_has_value", "_indexes")

    def __init__(self, job: Job, function: Any, has_value: bool, argnums: Any, has_aux: bool) -> None:
        super().__init__(job, function)
        self._has_value, self._has_aux = has_value, has_aux
        self._indexes = list(argnums) if hasattr(argnums, "__iter__") else [argnums]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not trace_state_clean():
            return self._function(*args, **kwargs)
        self._job.between_steps()
        results = self._function(*args, **kwargs)
        with self._job.recorder.log.guarding("steps"):
            indexes = [index % len(args) for index in self._indexes]
            others = [argument for index, argument in enumerate(args) if index not in indexes]
            value, gradients = results if self._has_value else (None, results)
            loss = value[0] if value is not None and self._has_aux else value
            self._job.differentiated([args[index] for index in indexes], (others, kwargs), loss, gradients)
        return results


class _Caller:
    """The caller of one jitted function, which works out the computation that each call ran.

    After the call, tracing is only a look-up, but still too slow for every step. So calls are told apart by
    only the arguments that have varied.
    """

    def __init__(self, job: Job, function: Any, traced: Any = None) -> None:
        """`traced` is for a function that was compiled ahead of time, and so has one computation."""
        self._job, self._traced = job, traced
        info = getattr(function, "_jit_info", None)
        self._static = {*getattr(info, "static_argnums", ()), *getattr(info, "static_argnames", ())}
        self._cache_size = getattr(function, "_cache_size", int)
        self._first: dict[Any, Any] | None = None
        self._varying: list[Any] = []
        self._by_key: dict[Any, Call] = {}
        self._cached, self._takes_steps, self._has_failed = -1, False, False

    def make(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls the function, reports the call to the job, and returns its results."""
        job = self._job
        if self._takes_steps or self._first is None:
            job.between_steps()
        compilations = job.compilations
        results = function(*args, **kwargs)
        if self._has_failed or job.recorder.is_forked or jax.config.jax_disable_jit:
            return results
        try:
            is_unchanged = self._cached == self._cache_size() and compilations == job.compilations
            call = self._by_key.get(self._key(args, kwargs)) if is_unchanged else None
            job.called(call or self._learn(function, args, kwargs, results), (args, kwargs), results)
        except Exception as error:
            self._has_failed = True
            job.recorder.log.failed("steps", error)
        return results

    def _key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._varying:
            return None
        by_name: dict[Any, Any] = dict((*enumerate(args), *kwargs.items()))
        return tuple([self._described(name, by_name.get(name), len(args)) for name in self._varying])

    def _is_static(self, name: Any, count: int) -> bool:
        return name in self._static or (isinstance(name, int) and name - count in self._static)

    def _described(self, name: Any, argument: Any, count: int) -> Any:
        if self._is_static(name, count):
            return argument
        leaves, structure = tree_flatten(argument)
        return structure, *[getattr(leaf, "shape", ()) for leaf in leaves]

    def _learn(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], results: Any) -> Call:
        by_name: dict[Any, Any] = dict((*enumerate(args), *kwargs.items()))
        described = {name: self._described(name, argument, len(args)) for name, argument in by_name.items()}
        first = self._first = self._first or described
        varying = [name for name in {**first, **described} if first.get(name) != described.get(name)]
        new = [name for name in varying if name not in self._varying]
        if new or len(self._by_key) > _MOST_SIGNATURES:
            self._varying += new
            self._by_key.clear()
        dynamic = {
            name: None if self._is_static(name, len(args)) else value for name, value in by_name.items()
        }
        dynamic_args = tuple(dynamic[index] for index in range(len(args)))
        arguments = dynamic_args, {name: dynamic[name] for name in kwargs}
        call = Call(self._job, self._traced or function.trace(*args, **kwargs), arguments, results)
        self._by_key[self._key(args, kwargs)], self._cached = call, self._cache_size()
        self._takes_steps |= call.is_step
        return call
