"""Lambda's `HOST.logs/DATA-UPDATE-PRECISION-Ngpus…/MODEL-BATCH/throughput/N`, with `thermal/N` beside it."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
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
from benchfleet.importers.tensorflow_log import record_failure, record_progress, replay
from benchfleet.schema.measurement import Measurement
from benchfleet.trial.parsers.tensorflow import TfCnnBenchmarks

_FOLDERS = re.compile(
    r"(?P<data>[a-z]+)-(?P<update>\w+)-(?P<precision>\w+)-(?P<gpus>\d+)gpus"
    r"(?P<distortions>-distortions)?(?P<inference>-inference)?/(?P<model>.+)-(?P<batch_size>\d+)"
)
_DEVICE = re.compile(r"device: \d+, name: (.+?), pci bus id")
_STEP_TIME = re.compile(r"images/sec: .* (\d{10})\s*$", re.M)
_TIMES_AND_RATES = re.compile(r"\d\d:\d\d:\d\d\.\d+|\b\d{10}\b|images/sec: \S+")
_THERMAL_ROW = re.compile(r"(\d{10}), *[^,]*,(.*)")


def read(path: Path, options: ImportOptions, messages: Messages) -> Iterator[ImportedTrial]:
    for log in files_under(path, r"\d+"):
        if log.parent.name != "throughput":
            continue
        with messages.reading(log):
            lines = read_lines(log)
            trial = _trial(log, lines)
            folder = log.parents[3]
            thermal, metadata = log.parents[1] / "thermal" / log.name, folder / "metadata"
            trial.host = folder.name.removesuffix(".logs") if folder.name.endswith(".logs") else None
            if metadata.is_file():
                _add_metadata(trial, metadata)
            trial.unmeasured["gpu_temp_max_c"] = "The run has no readable thermal log."
            if thermal.is_file():
                with messages.reading(thermal):
                    _add_thermal(trial, thermal)
            files = {"output.log": log, "thermal.csv": thermal, "metadata.txt": metadata}
            yield ImportedTrial(trial, {name: file for name, file in files.items() if file.is_file()}, folder)


def _trial(log: Path, lines: list[str]) -> Measurement:
    if not (case := _FOLDERS.fullmatch("/".join(log.parts[-4:-2]))):
        raise ValueError("expected folders named like syn-replicated-fp32-1gpus/resnet50-64 above this log")
    text = "\n".join(lines)
    if not re.search(r"tensorflow|images/sec|Traceback|Error", text, re.I):
        raise BadFile(log, 1, "this is not the output of tf_cnn_benchmarks")
    parser = TfCnnBenchmarks()
    progress = replay(parser, log, lines)
    batch_size, gpu_count = int(case["batch_size"]), int(case["gpus"])
    if parser.global_batch_size not in (None, batch_size * gpu_count):
        number = next(number for number, line in enumerate(lines, 1) if "Batch size:" in line)
        raise BadFile(log, number, f"the global batch is not the folders' {gpu_count} × {batch_size}")
    parameters = {
        "mode": "inference" if case["inference"] else "train",
        "precision": case["precision"],
        "batch_size": batch_size,
        "gpu_count": gpu_count,
        "data_mode": case["data"],
        "variable_update": case["update"],
        "distortions": bool(case["distortions"]),
    }
    first_step = _STEP_TIME.search(text)
    trial = new_trial(
        "lambda",
        [case[0], log.name, _TIMES_AND_RATES.findall(text)],
        case["model"],
        parameters,
        model=case["model"],
        framework="tensorflow",
        framework_version=progress.framework_version,
        repetition=int(log.name),
        started_at=datetime.fromtimestamp(int(first_step[1]), UTC) if first_step else None,
        gpu_name=", ".join(sorted(set(_DEVICE.findall(text)))) or None,
    )
    if progress.marks and progress.marks[-1].phase == "teardown":
        trial.status = "succeeded"
        record_progress(trial, progress)
    else:
        record_failure(trial, lines, "The log ends without `total images/sec`.")
    return trial


def _add_metadata(trial: Measurement, path: Path) -> None:
    rows = (re.match(r"(GPU \d+|\S+)\s+(\S.*)", line.strip()) for line in read_lines(path))
    metadata = {row[1]: row[2] for row in rows if row}
    trial.environment["metadata"] = metadata
    trial.driver_version = metadata.get("Nvidia") or metadata.get("AMDGPU")
    trial.kernel, trial.python_version = metadata.get("Kernel"), metadata.get("Python")
    # The script takes one word of the CPU's name, and for some makes it is this one.
    trial.cpu_name = None if metadata.get("CPU") == "Processor" else metadata.get("CPU")
    # Each run of the script overwrites this file, so the log knows better.
    if metadata.get("TF", "").startswith(trial.framework_version or ""):
        trial.framework_version = metadata.get("TF")
    names = {name for key, name in metadata.items() if key.startswith(("GPU ", "card"))}
    if trial.gpu_name is None and len(names) == 1:
        trial.gpu_name = names.pop()


def _add_thermal(trial: Measurement, path: Path) -> None:
    """Its throughput column starts with the previous run's figure, and is not read."""
    rows = []
    for number, line in enumerate(read_lines(path), 1):
        if row := _THERMAL_ROW.match(line):
            rows.append((int(row[1]), [cell.strip() for cell in row[2].split(",") if cell.strip()]))
        elif line.strip():
            raise BadFile(path, number, "expected `time, throughput, temperature…`")
    if not rows:
        return
    trial.started_at = datetime.fromtimestamp(rows[0][0], UTC)
    if (listed := max(len(cells) for _, cells in rows)) != trial.gpu_count:
        trial.unmeasured["gpu_temp_max_c"] = (
            f"The thermal log lists {listed} GPUs, and not which of them ran."
        )
        return
    temperatures_c = (
        float(cell) for _, cells in rows for cell in cells if re.fullmatch(r"\d+(\.\d+)?", cell)
    )
    trial.gpu_temp_max_c = max(temperatures_c, default=None)
