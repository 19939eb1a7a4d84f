"""Where the time of the profiled steps went, from PyTorch's trace."""

from __future__ import annotations

import gzip
import json
import re
import zlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

COMMUNICATION = "communication"
UNREADABLE = (OSError, EOFError, ValueError, LookupError, TypeError, zlib.error)
"""What reading a missing or damaged raw file can raise."""
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_COMMUNICATES = ("nccl", "rccl", "gloo:", "c10d::")
_WAITS_FOR_GPU = ("StreamSynchronize", "DeviceSynchronize", "EventSynchronize")
# A kernel's own name stands for its operator's where it was replayed from a graph.
_PRODUCT = re.compile(
    r"(?!triton_(poi|red|per))"  # These are named after the products whose results they go on with.
    r".*(mm_?$|addmv|::mv$|convolution|conv\dd|_conv_|::_?(cudnn|miopen|mkldnn)_rnn|_attention|attn|"
    r"triton_tem|gemm|nvjet|xmma|fmha|flash_(fwd|bwd)|Cijk_)"
)
_WITHOUT_TENSOR_CORES = re.compile("sgemm|ffma|simt|scudnn")
_CHANGES_LAYOUT = re.compile("nchwToNhwc|nhwcToNchw")
_SOFTMAX = re.compile("(?<!log)_softmax")

Span = dict[str, Any]


@dataclass
class Profile:
    """The time that each operator and kernel takes in one step, and how often each is called.

    On a GPU, an operator's time is that of the kernels that it launched.
    """

    is_on_gpu: bool
    operators_s: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    kernels_s: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    calls: dict[str, float] = field(default_factory=dict)
    synchronisations: dict[str, float] = field(default_factory=dict)
    """How often the host waited for the GPU, by the operator that made it."""
    purposes_s: dict[str, dict[str, float]] = field(default_factory=dict)
    """The operators' times by what they are for, as `_purposes` names it."""
    host_s: float = 0
    """The host's time without its waits for data and the GPU. Profiling makes it longer than it really is."""

    @property
    def busy_s(self) -> float:
        """The time in a step during which any operator, or on a GPU any kernel, ran."""
        return sum(self.operators_s.values())


class _Work(NamedTuple):
    """A kernel, or on the CPU an operator, with its time and the operator that launched it."""

    span: Span
    operator: Span
    time_us: float


def read_profile(file: IO[bytes], steps: int) -> Profile:
    """Returns the profile in a `trace.json.gz` of so many steps. Raises one of `UNREADABLE` if it can't."""
    with gzip.open(file) as trace:
        return profile_of(json.load(trace), steps)


def profile_of(trace: dict[str, Any], steps: int) -> Profile:
    """Returns the profile of a Chrome trace that PyTorch wrote of so many steps."""
    spans = [event for event in trace["traceEvents"] if event.get("ph") == "X"]
    operators, notes, calls = (
        [span for span in spans if span.get("cat") == category]
        for category in ("cpu_op", "user_annotation", "cuda_runtime")
    )
    by_id = {span["args"].get("External id"): span for span in operators}
    kernels = [span for span in spans if span.get("cat") in _ON_GPU]
    times_us: dict[int, float] = defaultdict(float)
    for span, time_us in _exposed(kernels) if kernels else _own_times(operators):
        times_us[id(span)] += time_us
    work = [
        _Work(span, by_id.get(span["args"].get("External id"), span) if kernels else span, times_us[id(span)])
        for span in sorted(kernels or operators, key=lambda span: span["ts"])
    ]
    profile = Profile(is_on_gpu=bool(kernels))
    for (span, operator, time_us), purpose in zip(work, _purposes(work, operators, notes)):
        name, time_s = COMMUNICATION if _communicates(span) else str(operator["name"]), time_us / 1e6 / steps
        profile.operators_s[name] += time_s
        profile.purposes_s.setdefault(purpose, defaultdict(float))[name] += time_s
        if kernels:
            profile.kernels_s[span["name"]] += time_s
    if not kernels and (collectives := list(filter(_communicates, notes))):  # Gloo has threads of its own.
        waits_us = (time_us for span, time_us in _exposed(operators + collectives) if _communicates(span))
        profile.purposes_s[COMMUNICATION] = {COMMUNICATION: sum(waits_us) / 1e6 / steps}
    profile.calls = {name: count / steps for name, count in Counter(s["name"] for s in operators).items()}
    waits = (by_id.get(span["args"].get("External id")) for span in calls if _synchronises(span))
    waiters = Counter(operator["name"] for operator in waits if operator)
    profile.synchronisations = {name: count / steps for name, count in waiters.items()}
    profile.host_s = _host_us(operators, calls, notes) / 1e6 / steps
    return profile


def _purposes(work: Sequence[_Work], operators: Sequence[Span], notes: Sequence[Span]) -> list[str]:
    """Returns what each piece of work is for. That is one of the words below, or `attention`."""
    is_loading = _is_within([(note["ts"], _end(note)) for note in notes if _loads(note)])
    is_updating = _is_within(list(_updates(operators, notes)))

    def purpose(span: Span, operator: Span) -> str:
        if _communicates(span):
            return COMMUNICATION
        if operator.get("cat") == "cpu_op" and is_loading(operator["ts"]):
            return "loading"
        if operator.get("cat") == "cpu_op" and is_updating(operator["ts"]):
            return "optimizer"
        if span["name"].startswith("Memcpy HtoD"):
            return "upload"
        if _CHANGES_LAYOUT.search(span["name"]):
            return "layout"
        if _PRODUCT.match(operator["name"]):
            return "plain products" if _WITHOUT_TENSOR_CORES.search(span["name"]) else "products"
        return "other"

    purposes = [purpose(span, operator) for span, operator, _ in work]
    for first, last in _unfused_attention([piece.operator["name"] for piece in work]):
        for n in range(first, last + 1):
            purposes[n] = COMMUNICATION if purposes[n] == COMMUNICATION else "attention"
    return purposes


def _unfused_attention(names: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yields the first and last index of each run of batched products that has a softmax in its midst."""
    first = last = None
    has_softmax = is_attention = False
    for n, name in enumerate([*names, "aten::mm"]):
        if name in ("aten::bmm", "aten::baddbmm"):
            first, last, is_attention = n if first is None else first, n, has_softmax
        elif _PRODUCT.match(name):
            if is_attention and first is not None and last is not None:
                yield first, last
            first, has_softmax, is_attention = None, False, False
        elif _SOFTMAX.search(name) and first is not None:
            has_softmax = True


def _updates(operators: Sequence[Span], notes: Sequence[Span]) -> Iterator[tuple[float, float]]:
    """Yields when each optimiser's update began and ended. Lightning runs the whole step within `step`."""
    backward_ends = sorted(_end(span) for span in operators if span["name"].startswith("autograd::engine"))
    for note in (note for note in notes if note["name"].startswith("Optimizer.step#")):
        last = bisect_right(backward_ends, _end(note))
        yield max([note["ts"], *backward_ends[last - 1 : last]]), _end(note)


def _host_us(operators: Sequence[Span], calls: Sequence[Span], notes: Sequence[Span]) -> float:
    if not (spans := [*operators, *calls, *notes]):
        return 0
    # A copy to or from memory that isn't pinned waits for the GPU within its call.
    waits = [span for span in calls if _synchronises(span) or "Memcpy" in span["name"]]
    waited_us = sum(time_us for _, time_us in _exposed([*waits, *filter(_loads, notes)]))
    return float(max(map(_end, spans)) - min(span["ts"] for span in spans) - waited_us)


def _is_within(intervals: Sequence[tuple[float, float]]) -> Callable[[float], bool]:
    return lambda at_us: any(start_us <= at_us < end_us for start_us, end_us in intervals)


def _end(span: Span) -> float:
    return float(span["ts"] + span["dur"])


def _loads(note: Span) -> bool:
    return str(note["name"]).startswith("enumerate(DataLoader)")


def _synchronises(call: Span) -> bool:
    return str(call["name"]).endswith(_WAITS_FOR_GPU)


def _communicates(span: Span) -> bool:
    return str(span["name"]).startswith(_COMMUNICATES)


def _exposed(kernels: Sequence[Span]) -> Iterator[tuple[Span, float]]:
    """Yields kernels with their microseconds, so that each moment counts once although streams overlap.

    A moment counts for communication only if nothing else ran then.
    """
    edges = sorted((at, n) for n, span in enumerate(kernels) for at in (span["ts"], span["ts"] + span["dur"]))
    running: set[int] = set()
    for (at_us, n), (next_us, _) in zip(edges, edges[1:]):
        running ^= {n}
        if running:
            yield min((kernels[m] for m in sorted(running)), key=_communicates), next_us - at_us


def _own_times(operators: Sequence[Span]) -> Iterator[tuple[Span, float]]:
    """Yields operators with microseconds that add up to each one's time without the operators it calls."""
    open_by_thread: dict[Any, list[Span]] = defaultdict(list)
    for span in sorted(operators, key=lambda span: (span["ts"], -span["dur"])):
        callers = open_by_thread[span["tid"]]
        while callers and callers[-1]["ts"] + callers[-1]["dur"] <= span["ts"]:
            callers.pop()
        if callers:
            yield callers[-1], -span["dur"]
        yield span, span["dur"]
        callers.append(span)
