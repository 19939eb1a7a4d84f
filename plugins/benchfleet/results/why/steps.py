"""What explains the difference between two trials' steady steps."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from benchfleet.results.why.profile import COMMUNICATION, Profile
from benchfleet.results.why.side import TrialEvidence

LEAST_ON_GPU = 0.02
"""Of a step. A GPU takes the same time for the same kernels, to well within this."""
LEAST_ON_HOST = 0.15
"""Two processes of one script can differ by a tenth in what their host does."""
_LEAST_WAIT, _LEAST_CLOCK_CHANGE = 0.05, 0.1
_TF32_APPLIES_TO = {"tf32_matmul": ("mm", "attention"), "tf32_convolution": ("conv",)}


class Cause(NamedTuple):
    kind: str
    name: str
    before: object
    after: object
    cost_s: float | None = None
    """How much longer it made the second trial. None for a lead whose cost isn't known."""


def _timed(kind: str, name: str, before_s: float, after_s: float) -> Cause:
    return Cause(kind, name, before_s, after_s, after_s - before_s)


def step_causes(a: TrialEvidence, b: TrialEvidence, step_s: tuple[float, float]) -> Iterator[Cause]:
    """Those that stand out from the noise. Their costs are per step."""
    shorter_s = min(step_s)
    if abs(b.wait_s - a.wait_s) >= _LEAST_WAIT * shorter_s:
        yield _timed("data", "waiting for data", a.wait_s, b.wait_s)
    if abs(b.stalls_s - a.stalls_s) >= _LEAST_WAIT * shorter_s:
        yield _timed("step", "a few slow steps", a.stalls_s, b.stalls_s)
    rest_s = [step_s[0] - a.wait_s - a.stalls_s, step_s[1] - b.wait_s - b.stalls_s]
    kind, name, least = "step", "the step, without waiting for data", LEAST_ON_HOST
    if a.profile and b.profile and a.profile.is_on_gpu == b.profile.is_on_gpu:
        found = list(_operators(a.profile, b.profile))
        least_s = shorter_s * (LEAST_ON_GPU if a.profile.is_on_gpu else LEAST_ON_HOST)
        if a.profile.is_on_gpu:
            found = [*_settings(a, b, a.profile, b.profile), *found]
            kind, name = "gpu_idle", "the GPU waits for its host"
            if waits := _more_waits(a.profile, b.profile):
                name, least = f"the GPU idles after {waits}", LEAST_ON_GPU
        else:
            kind, name = "host", "outside PyTorch's operators"
        yield from (cause for cause in found if abs(cause.cost_s or 0) >= least_s)
        # Profiling slows the host, so its share comes from the steps that were timed.
        rest_s = [max(rest_s[0] - a.profile.busy_s, 0), max(rest_s[1] - b.profile.busy_s, 0)]
    if abs(rest_s[1] - rest_s[0]) >= least * shorter_s:
        yield _timed(kind, name, *rest_s)


def kernel_leads(a: Profile, b: Profile, step_s: float) -> list[Cause]:
    """Their time is already in their operators' rows."""
    times_s = {n: (a.kernels_s.get(n, 0), b.kernels_s.get(n, 0)) for n in {*a.kernels_s, *b.kernels_s}}
    moves_s = {name: abs(after_s - before_s) for name, (before_s, after_s) in times_s.items()}
    moved = [name for name in _largest(moves_s, 5) if moves_s[name] >= LEAST_ON_GPU * step_s]
    return [Cause("kernel", name[:100], *times_s[name]) for name in moved]


def _operators(a: Profile, b: Profile) -> Iterator[Cause]:
    names = sorted({*a.operators_s, *b.operators_s})
    # One way of computing in place of another changes many operators, and is one cause.
    gone, new = (
        {name: time_s for name, time_s in one.operators_s.items() if name not in other.operators_s}
        for one, other in ((a, b), (b, a))
    )
    if sum(gone.values()) >= LEAST_ON_GPU * a.busy_s and sum(new.values()) >= LEAST_ON_GPU * b.busy_s:
        swapped = {n for n in names if n in gone or n in new or a.calls.get(n) != b.calls.get(n)} - {
            COMMUNICATION
        }
        names = [name for name in names if name not in swapped]
        yield _timed(
            "operator",
            f"{', '.join(_largest(new, 2))} in place of {', '.join(_largest(gone, 2))}",
            *(sum(side.operators_s.get(name, 0) for name in swapped) for side in (a, b)),
        )
    for name in names:
        kind = COMMUNICATION if name == COMMUNICATION else "operator"
        yield _timed(kind, name, a.operators_s.get(name, 0), b.operators_s.get(name, 0))


def _settings(a: TrialEvidence, b: TrialEvidence, of_a: Profile, of_b: Profile) -> Iterator[Cause]:
    """What makes many operators slower at once. Their own rows follow."""
    before, after = a.surroundings, b.surroundings
    for setting, signs in _TF32_APPLIES_TO.items():
        if before.get(setting) != after.get(setting):
            before_s, after_s = (
                sum(
                    s
                    for name, s in side.operators_s.items()
                    if any(sign in name for sign in signs) and name != COMMUNICATION
                )
                for side in (of_a, of_b)
            )
            yield Cause("environment", setting, before.get(setting), after.get(setting), after_s - before_s)
    if a.clock_mhz and b.clock_mhz and abs(ratio := a.clock_mhz / b.clock_mhz - 1) >= _LEAST_CLOCK_CHANGE:
        # At most what the kernels really lost: those that wait for memory don't follow the clock.
        cost_s = min(of_a.busy_s * ratio, of_b.busy_s - of_a.busy_s, key=abs)
        if cost_s * ratio > 0:
            yield Cause("clocks", "GPU clock (MHz)", a.clock_mhz, b.clock_mhz, cost_s)


def _more_waits(a: Profile, b: Profile) -> str | None:
    counts = {
        n: (a.synchronisations.get(n, 0), b.synchronisations.get(n, 0))
        for n in {*a.synchronisations, *b.synchronisations}
    }
    moves = {name: abs(after - before) for name, (before, after) in counts.items()}
    for name in _largest(moves, 1):
        if moves[name] >= 1:
            shown = ".item()" if name == "aten::_local_scalar_dense" else name
            before, after = counts[name]
            return f"{shown}, which waits for it {before:.3g} and then {after:.3g} times a step"
    return None


def _largest(values: Mapping[str, float], count: int) -> list[str]:
    return sorted(values, key=lambda name: (-values[name], name))[:count]
