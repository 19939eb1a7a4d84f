"""Counting a step's FLOPs at PyTorch's dispatcher: products, convolutions, attention and recurrent layers."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from ..framework import precision_name
from ..log import Unknowable, no_formula_for
from ..recorder import Recorder
from ..steps import COUNTING, OpenStep
from .framework import has_compiled, uses_tf32
from .hooks import Handling, Hook

# Under `inference_mode` these arrive whole, where otherwise autograd would have taken them apart.
_COMPOSITES = re.compile(
    r"(linear|(linalg_)?matmul|einsum|tensordot|conv(_transpose)?\dd|_convolution_mode|lstm|gru|rnn_\w+"
    r"|(lstm|gru)_cell|scaled_dot_product_attention)\."
)
# For each matrix product, the index of its first factor among its arguments.
_FIRST_FACTOR = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_int_mm", "_scaled_mm", "_scaled_mm_v2"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), 1),
    **dict.fromkeys(("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2", "grouped_mm_fallback"), 0),
}
_HEAVY = re.compile(r"rnn|lstm|gru|attention|attn|_mm|addmm|matmul|gemm|conv\dd|linear$|transformer")
_LIGHT = re.compile(r"_thnn_fused|flatten_weight|_fused_sdp_choice|all_?reduce|all_?gather|all_?to_?all")
_LIGHT_NAMESPACES = re.compile(r"aten|prims?|profiler|_?c10d.*|fsdp|_dtensor|torchvision|symm_mem")


class FlopCounter(TorchDispatchMode):
    """A dispatch mode that adds to the open step's FLOPs. Unlike PyTorch's, it omits recomputed work."""

    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder, is_models_work: Callable[[], bool]) -> None:
        super().__init__()
        self.is_entered = False
        self._recorder, self._log, self._is_models_work = recorder, recorder.log, is_models_work
        self._decided_for: OpenStep | None = None
        self._was_in_inference_mode = False
        self._eager_stance: Any = None
        self._triton_run: Any = None
        os.register_at_fork(after_in_child=self.leave)
        recorder.before_closing.append(self.leave)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Returns True, or else code that meets this mode once would never be compiled again."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Returns False, or else the first operator would import the compiler, which takes seconds."""
        return False

    def enter(self, is_capturing: bool) -> None:
        """Starts counting as a step or a pass begins. The first call in a step decides if it is counted."""
        step = self._recorder.step
        if step is not self._decided_for:
            self._decided_for = step
            counts_graph = is_capturing and "flops_per_step" not in self._recorder.options
            if self._recorder.wants_flops or counts_graph:
                with self._log.guarding("flops"):
                    self._begin(step)
        if step.flops is None or self.is_entered:
            return
        if _get_current_dispatch_mode():  # The job's own mode would remove ours in its place.
            step.flops = None
            return
        step.pauses.add(COUNTING)
        self.is_entered, self._was_in_inference_mode = True, torch.is_inference_mode_enabled()
        self.__enter__()
        if jit := sys.modules.get("triton.runtime.jit"):
            self._triton_run = jit.JITFunction.run
            Hook(self._log, "flops", self._triton_runs).patch(jit.JITFunction, "run")

    def leave(self) -> None:
        """Stops counting, if that can be done here: `inference_mode` and other modes must nest with ours."""
        if not self.is_entered or _get_current_dispatch_mode() is not self:
            return
        if torch.is_inference_mode_enabled() == self._was_in_inference_mode:
            self.is_entered = False
            self.__exit__(None, None, None)
            if self._triton_run:
                sys.modules["triton.runtime.jit"].JITFunction.run, self._triton_run = self._triton_run, None

    def end(self) -> None:
        """Discards the count of a step that is ending, if compiled code has hidden some of its work."""
        if self._recorder.step.flops is not None and self._runs_compiled():
            self._recorder.step.flops = None

    def make_way_for_compiler(self) -> None:
        """Stops counting before compiled code, which would hide its work and stay slow after this mode."""
        if not has_compiled():  # Once anything has been compiled, `_begin` allows for it.
            self._decided_for, self._recorder.step.flops = self._recorder.step, None
            self.leave()

    def restore_compiling(self) -> None:
        """Lets compiled code run again, if it was made to run eagerly to be counted."""
        if self._eager_stance:
            stance, self._eager_stance = self._eager_stance, None
            stance.__exit__(None, None, None)

    def _runs_compiled(self) -> bool:
        return has_compiled() and not self._eager_stance

    def _begin(self, step: OpenStep) -> None:
        if "transformer_engine_torch" in sys.modules:
            raise Unknowable("Transformer Engine's kernels can't be counted.")
        if self._runs_compiled():
            # Run as written, a compiled model rounds differently and needs more memory, so that comes last.
            if not self._recorder.inspection:
                return
            try:
                self._eager_stance = torch.compiler.set_stance("force_eager")
            except (AttributeError, RuntimeError):
                raise Unknowable("The model's compiled code couldn't be run as written.") from None
        step.flops = {}

    def _triton_runs(self, kernel: Any, *_: Any, **__: Any) -> Handling:
        """Gives up at a Triton kernel that seems to multiply matrices, since it bypasses the dispatcher."""
        is_counted = self._recorder.step.flops is not None and not self._runs_compiled()
        if is_counted and any(sign in kernel.src for sign in ("dot(", "attn", "attention")):
            raise Unknowable(no_formula_for(kernel.fn.__name__))
        yield

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        compiler = set_eval_frame(None)
        try:
            return self._run(operator, types, args, kwargs)
        finally:
            set_eval_frame(compiler)

    def _run(self, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(kind.__name__ == "DTensor" or kind.__module__.startswith("torchao") for kind in types):
            return NotImplemented  # It comes back here with this rank's share, or its real precision.
        if _COMPOSITES.match(operator.__name__) and _is_composite(operator):
            with self:
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs or {})
        out = operator(*args, **kwargs or {})
        # DTensor runs each new operator once more on fake tensors, to learn its result's shape.
        is_real = not any(kind.__name__ == "FakeTensor" for kind in types)
        if (step := self._recorder.step).flops is not None and is_real and self._is_models_work():
            try:
                if (count := _flops_of(operator, args, kwargs or {}, out)) and not _is_recomputed():
                    step.add_flops({_precision_of(operator, args): count})
            except Exception as error:
                self._log.failed("flops", error)
        return out


def _is_composite(operator: Any) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return operator.namespace == "aten" and has_kernel(operator.name(), "CompositeImplicitAutograd")


def _is_recomputed() -> bool:
    """Returns whether activation checkpointing is repeating a forward pass within the backward pass."""
    is_in_backward = torch._C._current_graph_task_id() != -1
    frame: Any = sys._getframe() if is_in_backward and torch.is_grad_enabled() else None
    while frame and "checkpoint" not in frame.f_code.co_filename.rpartition("/")[2]:
        frame = frame.f_back
    return frame is not None


def _flops_of(operator: Any, args: Any, kwargs: Any, out: Any) -> int:
    """Returns an operator's FLOPs. Raises Unknowable for one that may be heavy and has no formula."""
    name = operator.__name__.partition(".")[0].rstrip("_")
    if name in _FIRST_FACTOR:
        return _product_flops(*args[_FIRST_FACTOR[name] :][:2])
    if operator.namespace == "aten" and (flops := _layer_flops(name, args, out)) is not None:
        return flops
    if not any(isinstance(argument, (torch.Tensor, list, tuple)) for argument in args):
        return 0
    if _LIGHT.search(name) or (_LIGHT_NAMESPACES.fullmatch(operator.namespace) and not _HEAVY.search(name)):
        return 0
    # The makers of a custom operator can give PyTorch a formula for it.
    formulas = getattr(sys.modules.get("torch.utils.flop_counter"), "flop_registry", {})
    if operator.namespace not in ("aten", "higher_order") and operator.overloadpacket in formulas:
        return int(formulas[operator.overloadpacket](*args, **kwargs, out_val=out))
    raise Unknowable(no_formula_for(f"{operator.namespace}::{name}"))


def _precision_of(operator: Any, args: Any) -> str:
    """Returns the precision in which an operator that has FLOPs multiplies."""
    factor = [argument for argument in args[:2] if isinstance(argument, torch.Tensor)][-1]
    precision = precision_name(factor.dtype)
    by_cudnn = "convolution" in operator.__name__ or "rnn" in operator.__name__
    return "tf32" if precision == "fp32" and factor.is_cuda and uses_tf32(by_cudnn) else precision


def _product_flops(left: Any, right: Any) -> int:
    """Returns a matrix product's FLOPs. If only one factor has groups, a row or column meets only one."""
    if left.layout != torch.strided:
        return int(2 * left._nnz() * right.shape[-1])
    rows = left.shape[-2] if left.dim() > 1 else 1
    columns = right.shape[-1] if right.dim() > 1 else 1
    depth = left.shape[-1] * (2 if "float4" in str(left.dtype) else 1)  # Two of those share a byte.
    return int(2 * rows * depth * columns * (left.shape[0] if left.dim() == right.dim() == 3 else 1))


def _layer_flops(name: str, args: Any, out: Any) -> int | None:
    if name in ("convolution", "_convolution"):
        return _convolution(args[0], args[1], out, is_transposed=args[6])
    if name == "convolution_backward":  # Once for the input's gradient, and once for the weights'.
        return int(sum(args[10][:2]) * _convolution(args[1], args[2], args[0], is_transposed=args[7]))
    is_backward = name.endswith("backward")
    passes = 2 if is_backward else 1
    if name.startswith("_scaled_dot_product"):
        query, key, value = args[is_backward : is_backward + 3]
        return int(passes * 2 * prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]))
    if name in ("_cudnn_rnn", "_cudnn_rnn_backward", "miopen_rnn", "miopen_rnn_backward"):
        return passes * _linear(args[0], *args[1])
    if name in ("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"):
        return passes * _linear(args[0], *args[1:3])
    # PyTorch's own attention layers take these two short cuts in inference.
    if name == "_native_multi_head_attention" and not args[0].is_nested:
        return _linear(args[0], args[5], args[7]) + int(4 * args[0].numel() * args[1].shape[1])
    if name == "_transformer_encoder_layer_fwd" and not args[0].is_nested:
        weights = (argument for argument in args[1:18] if isinstance(argument, torch.Tensor))
        return _linear(args[0], *weights) + int(4 * args[0].numel() * args[0].shape[1])
    return None


def _linear(inputs: Any, *weights: Any) -> int:
    """Returns the FLOPs of multiplying a vector for each row of the inputs by each of the matrices."""
    return int(2 * prod(inputs.shape[:-1]) * sum(weight.numel() for weight in weights if weight.dim() == 2))


def _convolution(inputs: Any, weights: Any, outputs: Any, is_transposed: bool) -> int:
    return int(2 * (inputs if is_transposed else outputs).numel() * prod(weights.shape[1:]))
