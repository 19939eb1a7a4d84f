"""The Green AI study's `measurements_MODE/MODEL_FRAMEWORK_perf_N.txt` and `…_nvidia_smi_N.txt`."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from benchfleet.importers.base import (
    BadFile,
    ImportedTrial,
    ImportOptions,
    Messages,
    files_under,
    new_trial,
    read_lines,
)
from benchfleet.schema.measurement import Finding, Measurement

_NAME = r"(?P<model>.+)_(?P<framework>[^_]+)_(?P<tool>perf|nvidia_smi)_(?P<repetition>\d+)\.txt"
_COUNTER = re.compile(r"\s*(.*?)\s+(?:Joules\s+)?(power/energy-pkg/|power/energy-ram/|seconds time elapsed)")
_COLUMNS = {
    "power/energy-pkg/": "cpu_energy_j",
    "power/energy-ram/": "dram_energy_j",
    "seconds time elapsed": "duration_s",
}
# perf follows the locale, and always prints decimals: the last mark is the decimal one.
_PERF_NUMBER = re.compile(r"(\d[\d,.'\u2019\s]*)[.,](\d{2}|\d{4,})")
_WATTS = re.compile(r"(\d+(?:\.\d+)?) ?W", re.I)
_JOB_ERROR = re.compile(r"Traceback \(most recent|docker: Error|Workload failed|not a TTY")


def read(path: Path, options: ImportOptions, messages: Messages) -> Iterator[ImportedTrial]:
    """Yields a trial for each perf file, with its GPU's energy from the nvidia-smi file beside it."""
    runs: dict[tuple[Path, str, str, int], dict[str, Path]] = {}
    chosen = set(files_under(path, _NAME))
    for file in files_under(path if path.is_dir() else path.parent, _NAME):
        if name := re.fullmatch(_NAME, file.name, re.I):
            run = (file.parent, name["model"], name["framework"], int(name["repetition"]))
            runs.setdefault(run, {})[name["tool"].lower()] = file
    for (folder, model, framework, repetition), files in runs.items():
        if chosen.isdisjoint(files.values()):
            continue
        with messages.reading(next(iter(files.values()))):
            if "perf" not in files:
                raise ValueError("its perf file is missing, and only that has the run's duration")
            lines = read_lines(files["perf"])
            counters = _perf_counters(files["perf"], lines)
            trial = new_trial(
                "green-ai",
                [model, framework, repetition, counters],
                model,
                {"framework": framework, "mode": options.mode or _mode(folder, messages)},
                model=model,
                repetition=repetition,
                gpu_count=1,
                **counters,
            )
            _add_gpu_energy(trial, files.get("nvidia_smi"), counters["duration_s"])
            if error := next(filter(_JOB_ERROR.search, lines), None):
                remedy = "The script ignored exit codes: read the perf file to see whether the job finished."
                trial.findings.append(
                    Finding(code="job_error", verdict="suspect", evidence=error[:300], remedy=remedy)
                )
            yield ImportedTrial(trial, {f"{tool}.txt": file for tool, file in files.items()}, folder)


def _mode(folder: Path, messages: Messages) -> str | None:
    modes = [mode for mode in ("train", "inference") if mode[:5] in folder.name.lower()]
    if len(modes) == 1:
        return modes[0]
    messages.notice(f"{folder}: the folder's name doesn't say train or inference; give --mode")
    return None


def _perf_counters(path: Path, lines: list[str]) -> dict[str, float]:
    counters: dict[str, float] = {}
    for number, line in enumerate(lines, 1):
        if not (counter := _COUNTER.match(line)) or counter[1].startswith("<not "):
            continue
        if not (value := _PERF_NUMBER.fullmatch(counter[1])):
            raise BadFile(path, number, f"{counter[1]!r} is not a number as perf writes them")
        if (column := _COLUMNS[counter[2]]) in counters:
            raise BadFile(path, number, "a second run's counters start here; keep one run in each file")
        counters[column] = float(re.sub(r"\D", "", value[1]) + "." + value[2])
    if "duration_s" not in counters:
        raise BadFile(path, len(lines) - 1, "the file ends without perf's `seconds time elapsed`")
    return counters


def _add_gpu_energy(trial: Measurement, path: Path | None, duration_s: float) -> None:
    if not (readings_w := _power_readings(path) if path else []):
        trial.unmeasured["gpu_energy_j"] = "The run has no power readings from nvidia-smi."
        return
    # The study's own method, so that its published figures come out.
    trial.gpu_energy_j = trial.gpu_energy_integrated_j = math.fsum(readings_w)
    trial.gpu_energy_method = "integrated_power"
    trial.gpu_power_mean_w = trial.gpu_energy_j / duration_s if duration_s else None
    if abs(len(readings_w) - duration_s) > max(0.05 * duration_s, 1):
        evidence = f"There are {len(readings_w)} power readings for {duration_s:.0f} s."
        remedy = "Their sum is the GPU's energy only at one reading a second; measure the run again."
        trial.findings.append(Finding(code="sensor_gap", verdict="suspect", evidence=evidence, remedy=remedy))


def _power_readings(path: Path) -> list[float]:
    lines = read_lines(path)
    readings_w = []
    for number, line in enumerate(map(str.strip, lines), 1):
        # The script kills nvidia-smi, which can cut its last line short.
        cut_short = number == len(lines) and re.fullmatch(r"[\d.]+", line)
        if watts := _WATTS.fullmatch(line):
            readings_w.append(float(watts[1]))
        elif line and not cut_short and not line.startswith(("[", "power.draw")):  # Such as [N/A].
            raise BadFile(path, number, f"{line[:60]!r} is not a power reading such as `61.20 W`")
    return readings_w
