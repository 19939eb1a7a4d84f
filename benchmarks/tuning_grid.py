"""Measures a command with every combination of some speed-ups and values, for `benchmarks.tuning` to replay.

python -m benchmarks.tuning_grid FOLDER --apply tf32,bf16,loader --vary NAME=A,B,C -- COMMAND

It writes FOLDER/grid.json, with what each trial would tell the search. Each round has a new random order.
"""

import argparse
import json
import random
from dataclasses import asdict
from pathlib import Path

from benchfleet.campaign.experiments.readings import reading_of
from benchfleet.campaign.experiments.request import varied_values
from benchfleet.campaign.experiments.tune import Tuning
from benchfleet.campaign.experiments.tune_command import CommandTuning
from benchfleet.ingest.batch import Batch
from benchfleet.ingest.pipeline import Ingest
from benchfleet.settings import Settings
from benchfleet.stats.sequential.tuning import BASELINE, MOST_RUNS, Change
from benchfleet.suite.experiment import ExperimentRequest, GridCell
from benchfleet.suite.fleet import LOCAL
from benchmarks.tuning import every_setting


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--apply", default="")
    parser.add_argument("--vary", action="append", default=[])
    parser.add_argument("--gpus")
    parser.add_argument("--rounds", type=int, default=2, choices=range(2, MOST_RUNS + 1))
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()
    asked = ExperimentRequest(tune=True, tune_vary=arguments.vary, time_budget_s=24 * 3600)
    folder, settings = arguments.folder.absolute(), Settings.from_env()
    tuning = CommandTuning(settings, folder, arguments.command, arguments.gpus, asked)
    experiment = tuning.campaign.experiment
    assert experiment
    assert experiment.tune

    axes = [[Change(name)] for name in arguments.apply.split(",") if name]
    axes += [[Change(name, text) for text in texts[1:]] for name, texts in map(varied_values, arguments.vary)]
    changed, generator = [setting for setting in every_setting(axes) if setting], random.Random(0)
    readings, ingest = [], Ingest(settings)
    runs: dict[str, list[dict[str, object]]] = {}
    for number in range(arguments.rounds):
        for setting in [BASELINE, *generator.sample(changed, len(changed))]:
            side = experiment.tune.index_of(dict(setting))
            position = experiment.position(GridCell(number, 0, side))
            trial = tuning.measure(tuning.campaign.trial(LOCAL, position))
            ingest.validate(Batch([trial], just_measured=True))
            tuning.save(trial, "last-trial")
            readings.append(reading_of(experiment, position, trial.model_dump(mode="json")))
            bench = Tuning(tuning.campaign, readings)
            run, name = bench.run(setting, number), experiment.side(side).name if side else ""
            runs.setdefault(name, []).append(asdict(run))
            print(name or "baseline", run.gain, bench.why_unusable.get(setting, ""), flush=True)
            grid = {"long_shots": bench.search.long_shots, "runs": runs}
            (folder / "grid.json").write_text(json.dumps(grid, indent=1))


if __name__ == "__main__":
    main()
