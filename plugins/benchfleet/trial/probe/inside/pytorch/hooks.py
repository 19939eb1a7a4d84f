"""Running the probe's code around PyTorch's, where neither the compiler nor a pickler can see it.

A handler is a generator with the arguments of the function that it watches. If it yields, it is resumed
with the function's result, or closed if the function raised. What it then returns, if anything, replaces that
result. All that PyTorch calls must come through a hook, or it could be compiled itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from threading import get_ident
from types import FunctionType, SimpleNamespace
from typing import Any, Generator  # noqa: UP035 (Python 3.8 can't subscript that of collections.abc.)

import torch
from torch._C._dynamo.eval_frame import set_eval_frame

from ..log import Log

Handling = Generator[None, Any, Any]
is_traced = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
_FAILED = object()


class Hook:
    """A handler to run around PyTorch's functions. Its errors cost only one part of the probe."""

    def __init__(self, log: Log, part: str, handler: Callable[..., Handling]) -> None:
        self.muted_thread = 0
        """The id of a thread whose calls skip the handler, at almost no cost."""
        self._log, self._part, self._handler = log, part, handler

    def patch(self, owner: Any, name: str, while_compiling: bool = False) -> None:
        """Replaces a function or method by one that runs the handler around it."""
        call = getattr(owner, name)
        setattr(owner, name, watched := self.around(call, while_compiling))
        if operator := torch.jit._builtins._find_builtin(call):  # TorchScript knows these by their identity.
            torch.jit._builtins._register_builtin(watched, operator)

    def around(self, call: Callable[..., Any], while_compiling: bool = False) -> Callable[..., Any]:
        """Returns the function with this handler. `while_compiling` is for the compiler's own functions."""
        hook, thread, failed = self, get_ident, _FAILED
        is_skipped: Callable[[], bool] = bool if while_compiling else is_traced

        def watched(*args: Any, **kwargs: Any) -> Any:
            if is_skipped() or hook.muted_thread in (thread(), None):
                return call(*args, **kwargs)
            handling, result = hook.begin(args, kwargs), failed
            try:
                result = call(*args, **kwargs)
            finally:
                if handling:
                    result = hook.end(handling, result)
            return result

        return functools.wraps(call)(detached(watched))

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Handling | None:
        """Runs the handler up to its `yield`. Returns it, or None if it has finished or failed."""
        compiler = set_eval_frame(None)  # Within a compiled function, every new frame would be compiled.
        try:
            handling = self._handler(*args, **kwargs)
            return None if next(handling, _FAILED) else handling
        except Exception as error:
            self._log.failed(self._part, error)
            return None
        finally:
            set_eval_frame(compiler)

    def end(self, handling: Handling, result: Any) -> Any:
        """Resumes the handler with the function's result. Returns what the job is to get."""
        compiler = set_eval_frame(None)
        try:
            handling.close() if result is _FAILED else handling.send(result)
        except StopIteration as ended:
            return result if ended.value is None else ended.value
        except Exception as error:
            self._log.failed(self._part, error)
        finally:
            set_eval_frame(compiler)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a muted stand-in, since cloudpickle and dill save patched methods with a class."""
        return SimpleNamespace, (), {"muted_thread": None}


def ignore(*_: Any) -> None:
    """Does nothing. A hook goes around it where PyTorch takes a callback."""


def detached(function: Any) -> Any:
    """Returns a copy of a function with PyTorch's globals, so that pickling it saves none of ours.

    The function must read no global names.
    """
    scope = vars(torch.nn.modules.module)
    return FunctionType(function.__code__, scope, function.__name__, None, function.__closure__)


def hide_from_compiler(skip_code: Callable[[Any], None], *functions: Any) -> None:
    """Makes the compiler run these functions and the hooks as written, wherever it isn't tracing a caller."""
    watched = Hook(None, "", None).around(print)  # type: ignore[arg-type]
    for function in (watched, Hook.begin, Hook.end, *functions):
        skip_code(function.__code__)
