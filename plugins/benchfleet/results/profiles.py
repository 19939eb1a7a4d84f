"""Where the time of a few profiled steps went, from PyTorch's trace."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

COMMUNICATION = "communication"
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_COMMUNICATES = ("nccl", "rccl", "gloo:", "c10d::")
_WAITS_FOR_GPU = ("StreamSynchronize", "DeviceSynchronize", "EventSynchronize")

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

    @property
    def busy_s(self) -> float:
        """The time in a step during which any operator, or on a GPU any kernel, ran."""
        return sum(self.operators_s.values())


def profile_of(trace: dict[str, Any], steps: int) -> Profile:
    """Returns the profile of a Chrome trace that PyTorch wrote of so many steps."""
    spans = [event for event in trace["traceEvents"] if event.get("ph") == "X"]
    operators = [span for span in spans if span.get("cat") == "cpu_op"]
    names: dict[Any, Any] = {span["args"].get("External id"): span["name"] for span in operators}
    kernels = [span for span in spans if span.get("cat") in _ON_GPU]
    profile = Profile(is_on_gpu=bool(kernels))
    for span, time_us in _exposed(kernels) if kernels else _own_times(operators):
        launcher = str(names.get(span["args"].get("External id"), span["name"]))
        name = COMMUNICATION if _communicates(span) else launcher
        profile.operators_s[name] += time_us / 1e6 / steps
        if kernels:
            profile.kernels_s[span["name"]] += time_us / 1e6 / steps
    profile.calls = {name: count / steps for name, count in Counter(s["name"] for s in operators).items()}
    waits = (
        span for span in spans if span.get("cat") == "cuda_runtime" and span["name"].endswith(_WAITS_FOR_GPU)
    )
    waiters = Counter(filter(None, (names.get(span["args"].get("External id")) for span in waits)))
    profile.synchronisations = {name: count / steps for name, count in waiters.items()}
    return profile


def _communicates(span: Span) -> bool:
    return str(span["name"]).startswith(_COMMUNICATES)


def _exposed(kernels: Sequence[Span]) -> Iterator[tuple[Span, float]]:
    """Yields kernels with their microseconds, so that each moment counts once although streams overlap.

    A moment counts for communication only if nothing else ran then.
    """
    edges = sorted((at, n) for n, span in enumerate(kernels) for at in (span["ts"], span["ts"] + span["dur"]))
    running: set[int] = set()
    for (at_us, n), (next_us, _) in pairwise(edges):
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
