"""The platform benchmark's `PLATFORM-report.json`."""

import csv
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchfleet.importers.base import ImportedTrial, ImportOptions, Messages, files_under, new_trial
from benchfleet.schema.measurement import Epoch, Finding, Measurement

_SUFFIX = r"-report\.json"
_GLOBAL_BATCH_SIZE = 32  # Fixed in the script.


def read(path: Path, options: ImportOptions, messages: Messages) -> Iterator[ImportedTrial]:
    """Yields a trial for each report, on the host that its file is named after."""
    for file in files_under(path, f".*{_SUFFIX}") if path.is_dir() else [path]:
        with messages.reading(file):
            trial = _trial(json.loads(file.read_bytes()))
            platform = re.fullmatch(f"(.+){_SUFFIX}", file.name, re.I)
            trial.host = platform[1] if platform else None
            yield ImportedTrial(trial, {"report.json": file}, file.parent)


def _trial(report: Any) -> Measurement:
    if not isinstance(report, dict) or not isinstance(report.get("epoch_stats"), list):
        raise ValueError("expected an object with `time` and a list `epoch_stats`")
    if (duration_s := _number(report.get("time"), "time")) is None:
        raise ValueError("`time` is missing or not a number")
    epochs = list(_epochs(report["epoch_stats"]))
    machine = " ".join(f"{report.get('gpuinfo', '')}, {report.get('systeminfo', '')}".split())

    def listed(label: str, value: str = r".*?(?=, |,?\s*$)") -> str | None:
        match = re.search(rf"{re.escape(label)} *: *({value})", machine)
        return match[1] if match else None

    gpu_count, memory_kib = int(listed("Attached GPUs", r"\d+") or 0), listed("MemTotal", r"\d+")
    trial = new_trial(
        "report-json",
        [duration_s, [epoch.duration_s for epoch in epochs]],
        "bidirectional_lstm",
        {"epochs": len(epochs), "global_batch_size": _GLOBAL_BATCH_SIZE},
        suite="platforms",
        model="bidirectional_lstm",
        framework="keras",
        mode="train",
        status="succeeded",  # The script writes its report last.
        batch_size=_GLOBAL_BATCH_SIZE // gpu_count if gpu_count in (1, 2, 4, 8, 16, 32) else None,
        duration_s=duration_s,
        loss=epochs[-1].loss if epochs else None,
        accuracy=epochs[-1].accuracy if epochs else None,
        epochs=epochs,
        gpu_util_mean_pct=_number(report.get("gpu_usage"), "gpu_usage"),
        gpu_count=gpu_count or None,
        gpu_name=listed("Model Name"),
        cpu_name=listed("Model name"),
        cpu_count=listed("CPU(s)", r"\d+"),
        memory_bytes=int(memory_kib) * 1024 if memory_kib else None,
    )
    if trial.gpu_util_mean_pct is None:
        trial.unmeasured["gpu_util_mean_pct"] = "The script's GPU monitor took no readings."
    elif gpu_count > 1:
        evidence = f"gpu_util_mean_pct is of the first of {gpu_count} GPUs."
        remedy = "Compare it only with other reports of this script."
        trial.findings.append(
            Finding(code="first_gpu_only", verdict="trusted", evidence=evidence, remedy=remedy)
        )
    return trial


def _epochs(lines: list[Any]) -> Iterator[Epoch]:
    table = csv.DictReader(str(line).strip() for line in lines)
    for row in table:
        where = f"epoch_stats, line {table.line_num}"
        if None in row or None in row.values() or not row.get("epoch", "").isdigit():
            raise ValueError(f"{where}: expected a value for each of epoch,elapsed,loss,acc,val_loss,val_acc")
        yield Epoch(
            epoch=int(row["epoch"]),
            duration_s=_number(row.get("elapsed"), where),
            loss=_number(row.get("loss"), where),
            accuracy=_number(row.get("val_acc") or row.get("val_accuracy"), where),
        )


def _number(value: Any, where: str) -> float | None:
    """Returns a number, or None for what the script leaves empty or writes as a bare NaN."""
    try:
        number = math.nan if value in (None, "") else float(str(value))
    except ValueError:
        raise ValueError(f"{where}: {value!r} is not a number") from None
    return number if math.isfinite(number) else None
