"""How well `find_changes` finds known steps, and how often it finds steps that aren't there."""

import argparse
import json
import subprocess
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd

from benchfleet.schema.metrics import SPEED_AND_ENERGY
from benchfleet.stats.history.changes import Change, find_changes, not_yet_alerted
from benchfleet.stats.history.histories import Histories
from benchfleet.stats.history.marks import Mark
from benchfleet.stats.history.sick_hosts import SYMPTOMS, find_sick_hosts
from benchfleet.stats.trials import prepare_trials
from benchmarks.simulation import DATA, FIRST_NIGHT, NIGHTS, Floats, as_results, noise, stepped, with_failures

Found = list[list[int]]
Detector = Callable[[Floats], Found]

OTAVA = """
import json, sys
from otava.analysis import compute_change_points
print(json.dumps([[int(p.index) for p in compute_change_points(s)[0]] for s in json.load(sys.stdin)]))
"""


def benchfleet(values: Floats) -> Found:
    found: Found = [[] for _ in values]
    for change in find_changes(as_results(values)):
        found[int(change.job)].append((change.first_at - FIRST_NIGHT).days)
    return found


def otava(python: str, values: Floats) -> Found:
    """Apache Otava at its defaults, given each night's median."""
    medians = json.dumps(np.median(values, axis=2).tolist())
    return list(json.loads(subprocess.check_output([python, "-c", OTAVA], input=medians, text=True)))


def placed_pct(found: Found, truths: Found) -> float:
    """The share of histories in which every true step is found within two nights."""
    hits = [
        all(any(abs(night - true) <= 2 for night in nights) for true in truth)
        for nights, truth in zip(found, truths, strict=True)
    ]
    return 100 * sum(hits) / len(hits)


def rates_pct(detect: Detector, seed: int, count: int, correlation: float) -> dict[str, float]:
    generator = np.random.default_rng(seed)
    fresh = partial(noise, generator, correlation=correlation)
    nights = generator.integers(20, 81, count)
    rates = {
        "3% step placed": placed_pct(detect(stepped(fresh(count), nights, 3)), nights[:, None].tolist()),
        "unchanged, any alert": 100 * sum(map(bool, detect(fresh(count)))) / count,
    }
    nights = nights[: count // 5]
    three = generator.integers(-5, 6, (len(nights), 3)) + np.array([20, 45, 70])
    for size_pct in (3, 5, 10):
        undo_pct = 100 / (1 + size_pct / 100) - 100
        values = stepped(stepped(fresh(len(nights)), three[:, 0], size_pct), three[:, 1], size_pct)
        found = detect(stepped(values, three[:, 2], undo_pct))
        rates[f"three {size_pct}% steps, all placed"] = placed_pct(found, three.tolist())
        found = detect(stepped(stepped(fresh(len(nights)), nights, size_pct), nights + 7, undo_pct))
        rates[f"{size_pct}% undone after a week"] = placed_pct(found, np.c_[nights, nights + 7].tolist())
    return rates


def alerts(results: pd.DataFrame) -> list[list[tuple[int, Change]]]:
    """For each history, when and on what it would have alerted, had it been analysed every night."""
    trials = prepare_trials(results)
    found: list[list[tuple[int, Change]]] = [[] for _ in range(trials["job"].nunique())]
    alerted: list[Mark] = []
    nights = (trials["started_at"] - FIRST_NIGHT).dt.days
    for night in range(nights.max() + 1):
        for change in not_yet_alerted(find_changes(trials[nights <= night], ["duration_s"]), alerted):
            alerted.append(change.mark)
            found[int(change.job)].append((night, change))
    return found


def alert_nights(results: pd.DataFrame) -> Found:
    return [[night for night, _ in own] for own in alerts(results)]


def in_time_pct(found: Found, truths: Sequence[int], nights: int) -> float:
    hits = [any(0 <= night - true < nights for night in own) for own, true in zip(found, truths, strict=True)]
    return 100 * sum(hits) / len(hits)


def nightly_rates_pct(seed: int, count: int, correlation: float) -> dict[str, float]:
    generator = np.random.default_rng(seed)
    unchanged = alerts(as_results(noise(generator, count, correlation)))
    provisional = sum(any(change.provisional for _, change in own) for own in unchanged)
    nights = generator.integers(20, 81, count // 10)
    tiny, small, large = (
        alert_nights(as_results(stepped(noise(generator, len(nights), correlation), nights, size_pct)))
        for size_pct in (3, 10, 100)
    )
    return {
        f"unchanged, any alert in {NIGHTS} nights": 100 * sum(map(bool, unchanged)) / count,
        "unchanged, a provisional alert": 100 * provisional / count,
        "twofold step reported on its first night": in_time_pct(large, nights, 1),
        "10% step reported on its first night": in_time_pct(small, nights, 1),
        "10% step reported by its third night": in_time_pct(small, nights, 3),
        f"3% step reported by night {NIGHTS}": in_time_pct(tiny, nights, NIGHTS),
        "10% step, more than one alert": 100 * sum(len(own) > 1 for own in small) / len(nights),
    }


def failure_rates_pct(seed: int, count: int, chance: float) -> dict[str, float]:
    """For a job whose trials always failed now and then, with this chance. Its figures are left out."""
    generator = np.random.default_rng(seed)

    def failure_alerts(chances: Floats) -> Found:
        results = as_results(np.full((*chances.shape, 3), np.nan))
        return alert_nights(with_failures(results, generator, chances.repeat(3)))

    unchanged = failure_alerts(np.full((count, NIGHTS), chance))
    nights = generator.integers(20, 81, count // 10)
    some, every = (
        failure_alerts(np.where(np.arange(NIGHTS) >= nights[:, None], later, chance)) for later in (0.4, 1.0)
    )
    return {
        f"unchanged, any alert in {NIGHTS} nights": 100 * sum(map(bool, unchanged)) / count,
        "all fail, reported on the first night": in_time_pct(every, nights, 1),
        "all fail, reported by the third night": in_time_pct(every, nights, 3),
        "4 in 10 fail, reported within a week": in_time_pct(some, nights, 7),
    }


def print_real_series() -> None:
    for path in sorted(DATA.glob("series/*/*.csv")):
        values = pd.read_csv(path)["value"].to_numpy(dtype=float)
        changes = find_changes(as_results(values[None, :, None]))
        steps = [f"{(change.first_at - FIRST_NIGHT).days} ({change.change_pct:+.1f}%)" for change in changes]
        print(f"{path.parent.name}/{path.stem}, {len(values)} points: {', '.join(steps) or 'none'}")


def print_time_for_a_million_trials(seed: int) -> None:
    """75 cases on 50 hosts, every metric measured, and a fleet-wide step in a fifth of the cases."""
    generator = np.random.default_rng(seed)
    nights = np.repeat(np.where(np.arange(75) % 5, NIGHTS, 60), 50)
    results = as_results(noise(generator, len(nights)), hosts=50)
    for metric in dict.fromkeys((*SPEED_AND_ENERGY, *SYMPTOMS)):
        results[metric] = 100 * stepped(noise(generator, len(nights)), nights, 5).ravel()
    started_s = time.perf_counter()
    histories = Histories(results)
    print(f"preparing: {len(results)} trials, {time.perf_counter() - started_s:.1f} s")
    for analyse in (find_changes, find_sick_hosts):
        started_s = time.perf_counter()
        rows = len(analyse(histories))
        print(
            f"{analyse.__name__}: {len(results)} trials, {rows} rows, {time.perf_counter() - started_s:.1f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["steps", "nightly", "failures", "real", "speed"])
    parser.add_argument("--seed", type=int, default=2026)
    parser.add_argument("--histories", type=int, default=3000)
    parser.add_argument("--otava-python", help="a Python that has apache-otava, to run on the same histories")
    args = parser.parse_args()
    if args.part == "real":
        print_real_series()
    elif args.part == "failures":
        rates = {chance: failure_rates_pct(args.seed, args.histories, chance) for chance in (0.0, 0.02, 0.1)}
        print(f"By the usual chance that a trial fails, % of histories\n{pd.DataFrame(rates).round(2)}")
    elif args.part == "speed":
        print_time_for_a_million_trials(args.seed)
    else:
        columns: dict[str, Callable[[int, int, float], dict[str, float]]] = {
            "benchfleet": nightly_rates_pct if args.part == "nightly" else partial(rates_pct, benchfleet)
        }
        if args.otava_python and args.part == "steps":
            columns["otava"] = partial(rates_pct, partial(otava, args.otava_python))
        for correlation in (0.0, 0.5, 0.8) if args.part == "steps" else (0.0, 0.5):
            table = {name: rates(args.seed, args.histories, correlation) for name, rates in columns.items()}
            print(
                f"\nNights correlated {correlation}, % of histories\n{pd.DataFrame(table).round(2)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
