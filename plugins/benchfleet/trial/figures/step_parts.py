"""Where a steady step's time goes, and what to try for each part.

The profiler slows the host, and not the kernels. So only the kernels' times are taken from the profile. The
step's time, the waits for data and so the GPU's idle time come from the steps that were timed.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from benchfleet.schema.speedups import Speedup, SpeedupName, StepPart
from benchfleet.trial.probe.folder import Rank
from benchfleet.trial.probe.inside.steady import SteadyState
from benchfleet.trial.probe.inside.steps import COMPILING, EPOCH_START, Step, mean_per_step, weighted_quantile
from benchfleet.trial.probe.profile import COMMUNICATION, Profile

_LEAST_SHARE, _LEAST_STALLS_SHARE = 0.01, 0.05
_MOST_PROFILE_ERROR = 0.15


class _Remedy(NamedTuple):
    """The speed-ups for a part of a step, the likeliest first, and what a person could do besides."""

    speedups: Sequence[SpeedupName] = ()
    by_hand: str | None = None


_FOR_DATA = _Remedy(["loader"], "make each sample cheaper to read and prepare")
_FOR_EPOCHS = _Remedy([], "persistent_workers=True, or fewer workers")
_FOR_HOST = _Remedy(["compile", "fused_optimizer"], "a larger batch, or CUDA graphs")
_FOR_WAITS = _Remedy([], "read results less often, and copy to the GPU with non_blocking=True")
_FOR_COMPILING = _Remedy([], "keep shapes the same, or compile with dynamic=True")
_FOR_STALLS = _Remedy([], "look for what the script does every few steps, such as logging")
_FOR_ATTENTION = _Remedy(["compile", "bf16"], "F.scaled_dot_product_attention")
_FOR_COMMUNICATION = _Remedy([], "a larger batch on each rank, or no_sync() while accumulating gradients")
_FOR_PRODUCTS = _Remedy(["bf16", "channels_last", "cudnn_benchmark"])


class _Part(NamedTuple):
    kind: str
    name: str
    time_s: float
    remedy: _Remedy = _Remedy()


def step_parts(rank: Rank, steady: SteadyState, speedups: Sequence[Speedup]) -> list[StepPart]:
    """Returns the parts of a rank's mean steady step, the largest first, without those below 1%.

    Recompiling and starting epochs are added to the step. Other pauses, such as evaluation, are not.
    """
    if not steady.steps:
        return []
    parts = list(_parts(rank, steady))
    total_s = sum(part.time_s for part in parts)
    available = {speedup.name for speedup in speedups if speedup.state == "available"}
    rows = []
    for kind, name, time_s, remedy in sorted(parts, key=lambda part: -part.time_s):
        if time_s >= _LEAST_SHARE * total_s > 0:
            names = [speedup for speedup in remedy.speedups if speedup in available]
            advice = ", or ".join(
                filter(None, [f"--apply {','.join(names)}" if names else "", remedy.by_hand])
            )
            figures = {"time_s": float(f"{time_s:.6g}"), "share_pct": round(100 * time_s / total_s, 1)}
            rows.append(StepPart(kind=kind, name=name, advice=advice or None, speedups=names, **figures))
    return rows


def stalls_s(steps: Sequence[Step]) -> float:
    """Returns the time that a minority of slow steps adds to the mean step, apart from waiting for data."""
    usual_s = weighted_quantile(((step.time_s - step.wait_s, step.steps) for step in steps), 0.5)
    return max(mean_per_step(steps, lambda step: step.time_s - step.wait_s) - usual_s, 0)


def why_profile_misleads(rank: Rank, steady: SteadyState) -> str | None:
    """Returns why a rank's profile can't stand for its steady steps, or None if it can or there is none."""
    if not (rank.profile and steady.steps):
        return None
    if pauses := sorted(set(rank.profiled_pauses) & {COMPILING, *steady.left_out} - {EPOCH_START}):
        return f"The profiled steps include {pauses[0]}."
    elements = mean_per_step(steady.steps, lambda step: step.extent.elements)
    if rank.profiled_elements and abs(rank.profiled_elements - elements) > _MOST_PROFILE_ERROR * elements:
        return "The profiled steps had batches of another size than the mean step."
    if _computing_s(rank.profile) > (1 + _MOST_PROFILE_ERROR) * steady.step_s:
        return "The profiled operators took longer than a steady step."
    return None


def _parts(rank: Rank, steady: SteadyState) -> Iterator[_Part]:
    """Yields parts that add up to the mean step and its share of recompiling and of starting epochs."""
    rest_s, steps = steady.step_s, sum(step.steps for step in steady.window)
    profile = None if why_profile_misleads(rank, steady) else rank.profile
    if COMPILING in steady.left_out:
        yield _Part("compiling", "recompiling", steady.paused_s.get(COMPILING, 0) / steps, _FOR_COMPILING)
    elif rank.compile_s:  # Nearly every step compiles.
        compiling_s = min(rank.compile_s / rank.timed[-1].number, rest_s)
        yield _Part("compiling", "recompiling", compiling_s, _FOR_COMPILING)
        rest_s, profile = rest_s - compiling_s, None
    wait_s = 0 if "waits" in rank.unknown else mean_per_step(steady.steps, lambda step: step.wait_s)
    if rank.epoch and EPOCH_START in steady.left_out:
        starting_s = max(rank.epoch.start_s - wait_s, 0) / rank.epoch.steps
        yield _Part(
            "epoch", f"starting an epoch every {rank.epoch.steps:,.0f} steps", starting_s, _FOR_EPOCHS
        )
    # A short wait is timed on the host, and the GPU may have worked meanwhile.
    busy_s = _computing_s(profile) if profile and profile.is_on_gpu else 0
    yield _Part("data", "waiting for data", wait_s := max(min(wait_s, rest_s - busy_s), 0), _FOR_DATA)
    rest_s -= wait_s
    if (slow_s := min(stalls_s(steady.steps), rest_s - busy_s)) >= _LEAST_STALLS_SHARE * steady.step_s:
        yield _Part("step", "a few slow steps", slow_s, _FOR_STALLS)
        rest_s -= slow_s
    if profile and _computing_s(profile) <= (1 + _MOST_PROFILE_ERROR) * rest_s + _LEAST_SHARE * steady.step_s:
        yield from _profiled_parts(rank, profile, rest_s)
    else:
        needs_stop = rank.speedups and not rank.is_measured
        by_hand = "--stop-after-steps 30, which takes a profile" if needs_stop else None
        yield _Part("step", "the step, without waiting for data", rest_s, _Remedy([], by_hand))


def _profiled_parts(rank: Rank, profile: Profile, step_s: float) -> Iterator[_Part]:
    """Yields the parts of a step that takes this long without its waits for data."""
    busy_s = _computing_s(profile)
    scale = min(step_s / busy_s, 1) if busy_s else 1
    yield from (part._replace(time_s=scale * part.time_s) for part in _computing_parts(rank, profile))
    idle_s = step_s - scale * busy_s
    # A collective also waits for the other ranks, whose pace profiling has changed.
    exchanging_s = min(sum(profile.purposes_s.get(COMMUNICATION, {}).values()), idle_s)
    yield _Part(COMMUNICATION, "communication that no other work hides", exchanging_s, _FOR_COMMUNICATION)
    idle_s -= exchanging_s
    if not profile.is_on_gpu:
        remedy = _Remedy(["compile", "fused_optimizer"], "a larger batch")
        yield _Part(
            "host", "small operators, and Python" + ", and other ranks" * (rank.ranks > 1), idle_s, remedy
        )
        return
    if waits := profile.synchronisations:
        # Without its waits, the host would still need its own time, which is at most the profiled one.
        waiting_s = min(max(step_s - profile.host_s, 0), idle_s)
        name = f"the GPU idles after {_largest(waits, 1)} and the like, {sum(waits.values()):.2g} a step"
        yield _Part("synchronisation", name, waiting_s, _FOR_WAITS)
        idle_s -= waiting_s
    yield _Part("gpu_idle", "the GPU waits for its host", idle_s, _FOR_HOST)


def _computing_s(profile: Profile) -> float:
    return sum(part.time_s for part in _computing_parts(Rank(), profile))


def _computing_parts(rank: Rank, profile: Profile) -> Iterator[_Part]:
    """Yields the profile's own times. On the CPU it leaves out small operators, which profiling slows."""

    def time_s(purpose: str) -> float:
        return sum(profile.purposes_s.get(purpose, {}).values())

    yield _Part("attention", "attention that isn't fused", time_s("attention"), _FOR_ATTENTION)
    updates = profile.purposes_s.get("optimizer", {})
    name = "the optimiser" + ("" if any("_fused_" in name for name in updates) else ", which isn't fused")
    yield _Part("optimizer", name, time_s("optimizer"), _Remedy(["fused_optimizer"]))
    if not profile.is_on_gpu:
        yield _Part("operator", "products and convolutions", time_s("products"), _FOR_PRODUCTS)
        return
    plain_s, fast_s = time_s("plain products"), time_s("products")
    if {precision for count in rank.counts for precision in count.flops_by_precision} == {"fp32"}:
        plain_s, fast_s = plain_s + fast_s, 0
    yield _Part("precision", "products outside the tensor cores", plain_s, _Remedy(["bf16", "tf32"]))
    yield _Part("operator", "products and convolutions", fast_s, _FOR_PRODUCTS)
    yield _Part("layout", "changing the layout of images", time_s("layout"), _Remedy(["channels_last"]))
    remedy = _Remedy([], "pin_memory=True with non_blocking=True, or smaller samples")
    yield _Part("data", "copying to the GPU", time_s("upload"), remedy)
    others = profile.purposes_s.get("other", {})
    by_hand = None if rank.speedups or rank.settings.get("compiled") else "torch.compile"
    remedy = _Remedy(["compile", "bf16", "channels_last"], by_hand)
    yield _Part("elementwise", f"other operators, such as {_largest(others, 2)}", time_s("other"), remedy)


def _largest(values: Mapping[str, float], count: int) -> str:
    names = sorted(values, key=lambda name: (-values[name], name))[:count]
    plain = (
        ".item()" if name == "aten::_local_scalar_dense" else name.removeprefix("aten::") for name in names
    )
    return " and ".join(name[:40] for name in plain)
