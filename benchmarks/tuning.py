"""How near `tune`'s search comes to the best setting of a grid, beside random search, and how often it errs.

With no argument it uses made-up grids. With a file from `benchmarks.tuning_grid`, it uses that measured one.
"""

import argparse
import json
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from statistics import fmean, median

from benchfleet.stats.sequential.tuning import BASELINE, Change, Run, Setting, TuningSearch

NEAR_ENOUGH = math.log(0.97)


@dataclass
class Grid:
    """Every setting's true gain, as a logarithm, or None if it fails. `noise` is a run's deviation."""

    gains: Mapping[Setting, float | None]
    noise: float
    runs: Mapping[Setting, Sequence[Run]] = field(default_factory=dict)
    """A measured grid's real runs, which have the diagnosis."""
    long_shots: Sequence[str] = ()

    @property
    def changes(self) -> list[Change]:
        return sorted({change for setting in self.gains for change in setting}, key=str)


@dataclass
class GridBench:
    """Gives a search runs from a grid, with noise. Everything learns the same."""

    grid: Grid
    generator: random.Random
    most_runs: float = math.inf
    """After so many runs, it raises StopIteration."""
    runs: int = field(default=0, init=False)
    left_s = math.inf

    def run(self, setting: Setting, number: int) -> Run:
        if self.runs >= self.most_runs:
            raise StopIteration
        self.runs += 1
        speedups = [change.name for change in self.grid.changes if change.value is None]
        real = (
            self.generator.choice(self.grid.runs[setting]) if self.grid.runs else Run(0, available=speedups)
        )
        available, gain = [name for name in real.available if name in speedups], self._drawn(setting)
        return replace(real, gain=gain, job_failed=gain is None, available=available)

    def pair(self, setting: Setting, number: int) -> Run:
        return Run((self._drawn(setting) or 0) - (self._drawn(BASELINE) or 0))

    def learning(self, setting: Setting) -> str:
        return "identical"

    def _drawn(self, setting: Setting) -> float | None:
        gain = self.grid.gains[setting]
        return None if gain is None else self.generator.gauss(gain, self.grid.noise)


def every_setting(axes: Sequence[Sequence[Change]]) -> list[Setting]:
    """Returns the settings that have at most one change of each axis."""
    return [frozenset(filter(None, chosen)) for chosen in product(*([None, *axis] for axis in axes))]


def searched(grid: Grid, seed: int, most_runs: float = math.inf) -> TuningSearch:
    """Returns the search after it has ended, or has had `most_runs` runs before its confirmation."""
    values = [change for change in grid.changes if change.value is not None]
    search = TuningSearch(GridBench(grid, random.Random(seed), most_runs), values, grid.long_shots)
    try:
        search.run()
    except StopIteration:
        search.recommended = None
    return search


def best_of_random_runs(grid: Grid, seed: int, runs: int) -> Setting:
    """Returns the setting that looked best among the baseline and others drawn at random."""
    bench = GridBench(grid, generator := random.Random(seed))
    drawn = [BASELINE, *generator.sample([setting for setting in grid.gains if setting], runs - 1)]
    gains = {setting: gain for setting in drawn if (gain := bench.run(setting, 0).gain) is not None}
    return max(gains, key=gains.__getitem__)


def made_up_grid(seed: int, noise: float) -> Grid:
    """Returns 96 settings of a job whose step takes as long as the slower of its loader and its GPU."""
    generator = random.Random(seed)
    uniform, axes = (
        generator.uniform,
        [[Change(name)] for name in ("tf32", "bf16", "fused_optimizer", "loader")],
    )
    axes += [[Change("kernel", "b"), Change("kernel", "c")], [Change("cache", "on")]]
    products, rest, optimizer, loader = uniform(20, 200), uniform(5, 50), uniform(0, 10), uniform(0, 200)
    tf32, bf16, workers, cache = uniform(1, 2.5), uniform(0.7, 4), uniform(1, 4), uniform(0.9, 1.5)
    kernels = {change: uniform(0.75, 1.3) for change in axes[4]}
    crashing = generator.choice([None, None, *axes[1], *axes[4]])

    def gain(setting: Setting) -> float | None:
        has = {change.name for change in setting}
        gpu = products / (bf16 if "bf16" in has else tf32 if "tf32" in has else 1) + rest
        gpu = gpu * math.prod(kernels.get(change, 1) for change in setting)
        gpu += optimizer / (4 if "fused_optimizer" in has else 1)
        data = loader / (workers if "loader" in has else 1) / (cache if "cache" in has else 1)
        return None if crashing in setting else -math.log(max(gpu, data))

    return Grid({setting: gain(setting) for setting in every_setting(axes)}, noise)


def measured_grid(path: Path) -> Grid:
    """Returns a measured grid, with the noise of its repeats."""
    saved = json.loads(path.read_text())
    runs = {
        frozenset(Change(*name.split("=", 1)) for name in changes.split(",") if name): [
            Run(**run) for run in its_runs
        ]
        for changes, its_runs in saved["runs"].items()
    }
    gains = {setting: [run.gain for run in runs[setting] if run.gain is not None] for setting in runs}
    squares = sum((gain - fmean(values)) ** 2 for values in gains.values() for gain in values)
    noise = math.sqrt(squares / sum(len(values) - 1 for values in gains.values() if values))
    means = {setting: fmean(values) if values else None for setting, values in gains.items()}
    return Grid(means, noise, runs, saved["long_shots"])


def false_recommendation_pct(searches: int, noise: float) -> float:
    """Returns how often something is recommended where no change does anything."""
    flat = Grid(dict.fromkeys(made_up_grid(0, 0).gains, 0.0), noise)
    return 100 * fmean(searched(flat, seed).recommended is not None for seed in range(searches))


def shortfalls(grids: Sequence[Grid], choose: Callable[[Grid, int], Setting]) -> list[float]:
    """Returns the logarithm of each chosen setting's true speed over that of its grid's best."""
    return [
        (grid.gains[choose(grid, seed)] or 0) - max(gain for gain in grid.gains.values() if gain is not None)
        for seed, grid in enumerate(grids)
    ]


def print_replays(title: str, grids: Sequence[Grid]) -> None:
    size = len(grids[0].gains)
    methods: dict[str, Callable[[Grid, int], Setting]] = {
        f"tune, at most {size // 4} runs": lambda grid, seed: searched(grid, seed, size // 4).ranked()[0],
        f"random, {size // 4} runs": lambda grid, seed: best_of_random_runs(grid, seed, size // 4),
        "tune's recommendation": lambda grid, seed: searched(grid, seed).recommended or BASELINE,
    }
    runs = [sum(map(len, searched(grid, seed).runs.values())) for seed, grid in enumerate(grids)]
    print(
        f"{title}: {size} settings, {grids[0].noise:.1%} noise. A whole search takes {median(runs):g} runs."
    )
    for name, choose in methods.items():
        found = shortfalls(grids, choose)
        near = fmean(shortfall >= NEAR_ENOUGH for shortfall in found)
        print(
            f"  {name:24} {fmean(map(math.exp, found)):6.1%} of the best; 97% of it in {near:.0%} of replays"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("grid", nargs="?", type=Path)
    parser.add_argument("--replays", type=int, default=500)
    arguments = parser.parse_args()
    if arguments.grid:
        print_replays(str(arguments.grid), [measured_grid(arguments.grid)] * arguments.replays)
        return
    for noise in (0.005, 0.02):
        print_replays("Made-up grids", [made_up_grid(seed, noise) for seed in range(arguments.replays)])
    for noise in (0.02, 0.1):
        false_pct = false_recommendation_pct(4 * arguments.replays, noise)
        print(f"With no real gain and {noise:.0%} noise, {false_pct:.2f}% of searches recommend something.")


if __name__ == "__main__":
    main()
