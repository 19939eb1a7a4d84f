"""A trial's raw files, and where the time of its profiled steps went, from PyTorch's trace."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, Self

from benchfleet.schema.measurement import Measurement
from benchfleet.schema.raw_format import MEASUREMENT_FILE, NODES_FOLDER, decode, node_folder
from benchfleet.store.raw import Store, trial_key

_LOCAL = "file://"


@dataclass(frozen=True)
class RawFiles:
    """The folder of one trial in the store."""

    store: Store
    key: str
    trial_id: str

    @classmethod
    def of(cls, store: Store, trial: Any) -> Self:
        """Returns the folder of a row of `results`.

        `raw_uri` is not followed: the store may have moved, and a row must not lead outside it.
        """
        imported = f"imports/trials/{trial.trial_id}"
        is_imported = (trial.raw_uri or "").endswith(imported)
        return cls(
            store, imported if is_imported else trial_key(trial.campaign_id, trial.trial_id), trial.trial_id
        )

    def of_node(self, rank: int) -> Self:
        """Returns the folder of the trial's node of this rank. That of rank 0 is the trial's own."""
        return replace(self, key=f"{self.key}/{node_folder(rank)}".removesuffix("/"))

    def names(self) -> list[str]:
        """Returns the names of its files, without `files/` and `nodes/`, which the measurement lists."""
        return [name for name in self.store.children(self.key) if name not in ("files", NODES_FOLDER)]

    def why_missing(self, raw_uri: str | None) -> str | None:
        """Returns where to find a trial that was stored at `raw_uri`, if this store has none of its files."""
        if not raw_uri or self.store.children(self.key):
            return None
        return (
            f"The raw files of {self.trial_id} were stored at {raw_uri}, and are not in the store at "
            f"{self.store.uri('')}. Set BENCHFLEET_STORE to the store that has them."
        )

    def open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Opens one of its files. Raises FileNotFoundError for anything but a file inside the store."""
        key = f"{self.key}/{name}"
        if ".." in key.split("/") or "\0" in key:
            raise FileNotFoundError(name)
        if (uri := self.store.uri(key)).startswith(_LOCAL):
            # A job can leave a symbolic link among its files.
            path, root = (Path(u.removeprefix(_LOCAL)).resolve() for u in (uri, self.store.uri("")))
            if not (path.is_relative_to(root) and path.is_file()):
                raise FileNotFoundError(name)
        return self.store.open(key)

    def measurement(self) -> Measurement:
        """Reads its measurement.json."""
        with self.open(MEASUREMENT_FILE) as file:
            return decode(file.read(), MEASUREMENT_FILE)

    def tail(self, name: str, most_bytes: int) -> str:
        """Returns the end of a text file, from the start of a line where there is one."""
        with self.open(name) as file:
            start = file.seek(max(0, file.seek(0, 2) - most_bytes))
            text = file.read().decode(errors="replace")
        return (text.partition("\n")[2] or text) if start else text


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
