"""`bf16`: a model's products in bfloat16, by autocast. Its weights, its outputs and the loss stay in fp32."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import textwrap
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..pytorch.hooks import Handling
from .base import MOST_BLOCKS, AlreadyOn, CalledModel, NotApplicable, Speedup, place_of, script_frame

ROUNDS_TO_ONE = (
    "The loss takes the logarithm of a sigmoid, which bf16 rounds to 1 above 0.998. That can end learning "
    "at any step. Give the loss the logits, as with BCEWithLogitsLoss."
)
_SIGMOID, _COMPILED = ("SigmoidBackward0",), ("CompiledFunctionBackward",)
_CROSS_ENTROPY = ("BinaryCrossEntropyBackward0",)
_LOGARITHMS = (*_CROSS_ENTROPY, "LogBackward0", "Log1PBackward0")
_IN_MODEL = "benchfleet_in_model"  # Only a model's own sigmoid runs under autocast, so it gets this mark.
# A search stops at these nodes, since a sigmoid before one is not what the logarithm is given.
_LAYER = re.compile("[Mm]mBackward|Convolution|Softmax|Norm|Sigmoid|Compiled")
_MOST_NODES = 12  # A loss is a few operators after its sigmoid: views, `1 - p`, a clamp, a mean.


class Bf16(Speedup):
    """Runs each call of a model under autocast, and leaves the model itself as it is.

    A loss outside the model is left out of autocast, which refuses some, such as `BCELoss`.
    """

    trainer_argument = "bf16=True"

    def __init__(self) -> None:
        super().__init__()
        self._places: set[tuple[Any, int]] = set()

    def check(self, called: CalledModel) -> None:
        # Accelerate, and so the Trainer, puts autocast around `forward` and keeps the original beside it.
        has_wrapped_forward = any("_original_forward" in vars(layer) for layer in called.layers)
        is_on = torch.is_autocast_enabled() if called.device.type == "cuda" else _is_on_for_cpu()
        if is_on or has_wrapped_forward:
            raise AlreadyOn("The script uses autocast.")
        if any(weight.dtype in (torch.bfloat16, torch.float16) for weight in called.weights):
            raise AlreadyOn("The model's weights have 16 bits.")
        if not any(weight.dtype == torch.float32 for weight in called.weights):
            raise NotApplicable("Autocast changes only fp32, and the model has no such weights.")
        called.require_whole()
        if called.device.type != "cpu":
            called.require_gpu(least_capability=8)

    def apply(self, called: CalledModel) -> None:
        called.model.around_call = functools.partial(self._call, called.model, called.device.type)

    def _call(self, model: Any, device_type: str) -> Handling:
        with torch.autocast(device_type, torch.bfloat16):
            outputs = yield
        frame = script_frame()
        if (place := (frame.f_code, frame.f_lineno)) not in self._places and len(self._places) < MOST_BLOCKS:
            self._places.add(place)
            _mark_sigmoids(outputs)
            self.write(_lines(CalledModel(model).names(), device_type, outputs))
        leaves, structure = tree_flatten(outputs)
        if any(map(_is_half, leaves)):
            return tree_unflatten([leaf.float() if _is_half(leaf) else leaf for leaf in leaves], structure)
        return None


def marking_sigmoids() -> Handling:
    """Goes around a model's call, and marks the sigmoids near its end, which autocast would run in bf16."""
    outputs = yield
    _mark_sigmoids(outputs)


def has_log_of_sigmoid(losses: Any) -> bool:
    """Returns whether a loss takes the logarithm of a model's sigmoid, as the original GAN's does.

    Compiled code hides its operators, but what it gives to `binary_cross_entropy` is nearly always a sigmoid.
    """
    ends = _nodes_of(losses)
    sigmoids = _nodes_near(_nodes_near(ends, _LOGARITHMS), _SIGMOID)
    compiled = _nodes_near(_nodes_near(ends, _CROSS_ENTROPY), _COMPILED)
    return any(_IN_MODEL in sigmoid.metadata for sigmoid in sigmoids) or bool(compiled)


def _mark_sigmoids(outputs: Any) -> None:
    for sigmoid in _nodes_near(_nodes_of(outputs), _SIGMOID):
        sigmoid.metadata[_IN_MODEL] = True


def _nodes_of(tensors: Any) -> list[Any]:
    return [leaf.grad_fn for leaf in tree_flatten(tensors)[0] if isinstance(leaf, torch.Tensor)]


def _nodes_near(nodes: list[Any], names: tuple[str, ...]) -> list[Any]:
    """Returns the nodes of autograd's graph with these names, at the given ones or shortly before."""
    near = level = set(filter(None, nodes))
    for _ in range(_MOST_NODES):
        passed = (node for node in level if not _LAYER.search(type(node).__name__))
        level = {before for node in passed for before, _ in node.next_functions if before} - near
        near = near | level
    return [node for node in near if type(node).__name__ in names]


def _is_on_for_cpu() -> bool:
    return bool(
        torch.is_autocast_enabled("cpu") if torch.__version__ >= "2.4" else torch.is_autocast_cpu_enabled()
    )


def _is_half(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.bfloat16, torch.float16)


def _lines(names: list[str], device_type: str, outputs: Any) -> str:
    """Returns the script's statement that is calling a model, rewritten to do so under autocast."""
    frame = script_frame()
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    statements = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt))
    simple = (node for node in statements if not hasattr(node, "body"))
    call: Any = next((s for s in simple if s.lineno <= frame.f_lineno <= (s.end_lineno or 0)), None)
    text = ast.get_source_segment(source, call, padded=True) if call else f"outputs = {names[0]}(...)"
    lines = [
        f"# In place of {place_of(frame)}:",
        f'with torch.autocast("{device_type}", torch.bfloat16):',
        textwrap.indent(textwrap.dedent(text or ""), "    "),
    ]
    casts = []
    is_assigned = isinstance(call, ast.Assign) and isinstance(call.value, ast.Call)
    if is_assigned and ast.get_source_segment(source, call.value.func) in (*names, "self"):
        targets = getattr(call.targets[0], "elts", None)
        for target, output in zip(targets, outputs) if targets else [(call.targets[0], outputs)]:
            if _is_half(output) and isinstance(target, (ast.Name, ast.Attribute)):
                casts.append("{0} = {0}.float()".format(ast.get_source_segment(source, target)))
    if not casts and any(map(_is_half, tree_flatten(outputs)[0])):
        casts.append("# Give the model's outputs a .float() before a loss that is outside this block.")
    return "\n".join([*lines, *casts])
