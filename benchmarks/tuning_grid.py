"""Measures a command with every combination of some speed-ups and values, for `benchmarks.tuning` to replay.

python -m benchmarks.tuning_grid FOLDER --apply tf32,bf16,loader --vary NAME=A,B,C -- COMMAND

It writes FOLDER/grid.json. Each setting runs once, in random order, and every fourth again, for the noise.
"""

import argparse
import json
import random
from pathlib import Path

from benchfleet.campaign.experiments.request import varied_values
from benchfleet.campaign.experiments.tune_command import CommandTuning
from benchfleet.settings import Settings
from benchfleet.stats.sequential.tuning import Change
from benchfleet.suite.experiment import ExperimentRequest, GridCell
from benchfleet.suite.fleet import LOCAL
from benchmarks.tuning import every_setting


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--apply", default="")
    parser.add_argument("--vary", action="append", default=[])
    parser.add_argument("--gpus")
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()
    asked = ExperimentRequest(tune=True, tune_vary=arguments.vary, time_budget_s=24 * 3600)
    folder = arguments.folder.absolute()
    tuning = CommandTuning(Settings.from_env(), folder, arguments.command, arguments.gpus, asked)
    experiment = tuning.campaign.experiment
    assert experiment
    assert experiment.tune

    axes = [[Change(name)] for name in arguments.apply.split(",") if name]
    axes += [[Change(name, text) for text in texts[1:]] for name, texts in map(varied_values, arguments.vary)]
    random.Random(0).shuffle(settings := every_setting(axes))
    speeds: dict[str, list[float]] = {}
    for number, chosen in enumerate((settings, settings[::4])):
        for side in (experiment.tune.index_of(dict(setting)) for setting in chosen):
            trial = tuning.measure(
                tuning.campaign.trial(LOCAL, experiment.position(GridCell(number, 0, side)))
            )
            tuning.save(trial, "last-trial")
            name = experiment.side(side).name if side else ""
            speed = trial.throughput if trial.status == "succeeded" else None
            speeds.setdefault(name, []).extend([speed] if speed else [])
            print(name or "baseline", speed or trial.status_reason, flush=True)
            (folder / "grid.json").write_text(json.dumps(speeds, indent=1))


if __name__ == "__main__":
    main()
