"""CaT's `MODEL-bsN-epN-DEPLOYMENT-DATE/` folders, each with its `log-….txt` and `info-….txt`."""

import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from statistics import fmean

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
from benchfleet.schema.measurement import Finding, Measurement
from benchfleet.trial.parsers.tensorflow import TfOfficial

_LOG_NAME = (
    r"log-((?P<model>.+)-bs(?P<batch>\d+)-ep(?P<epochs>\d+)-(?P<tracer>.+)-(?P<date>[\d_]+-[\d_]+))\.txt"
)
_GPU_ROW = re.compile(r"(\d+) ?%, .*, (\d+) ?MiB")
_MARGIN_S = 10
_LARGEST_KEPT_BYTES = 100_000_000


def read(path: Path, options: ImportOptions, messages: Messages) -> Iterator[ImportedTrial]:
    for log in files_under(path, _LOG_NAME):
        with messages.reading(log):
            trial = _trial(log, options)
            for telemetry in log.parent.glob("nvidia-smi-*.csv"):
                with messages.reading(telemetry):
                    _add_gpu_use(trial, telemetry)
            for dstat in log.parent.glob("dstat-*.csv"):
                if host := re.search(r'"Host:","([^"]+)"', "\n".join(read_lines(dstat)[:10])):
                    trial.host = trial.hostname = host[1]
            files = {"output.log" if file == log else file.name: file for file in _files_kept(log, messages)}
            yield ImportedTrial(trial, files, log.parent.parent)


def _trial(log: Path, options: ImportOptions) -> Measurement:
    name = re.fullmatch(_LOG_NAME, log.name, re.I)
    assert name is not None
    lines = read_lines(log)
    text = "\n".join(lines)
    if not text.strip():
        raise BadFile(log, 1, "the log is empty")
    info = log.with_name(f"info-{name[1]}.txt")
    gpus = re.search(r"^GPUs: *(\d+)", "\n".join(read_lines(info)), re.M | re.I) if info.exists() else None
    gpu_count, global_batch = int(gpus[1]) if gpus else None, int(name["batch"])
    elapsed = re.search(r"ELAPSED TIME: (\d+) s", text)
    if len(ends := [number for number, line in enumerate(lines, 1) if "ELAPSED TIME: " in line]) > 1:
        raise BadFile(log, ends[1], "a second run ends here; keep one run in each file")
    wrapper = "none" if name["tracer"] == "vanilla" else name["tracer"]
    trial = new_trial(
        "cat",
        [name[1], elapsed and elapsed[1]],
        name["model"],
        {"global_batch_size": global_batch, "gpu_count": gpu_count, "wrapper": wrapper}
        | {"epochs": int(name["epochs"])},
        model=name["model"],
        framework="tensorflow",
        mode="train",
        batch_size=global_batch // gpu_count if gpu_count and global_batch % gpu_count == 0 else None,
        started_at=datetime.strptime(name["date"], "%Y_%m_%d-%H_%M").replace(tzinfo=options.timezone),
    )
    finished = "Run stats:" in text
    if elapsed is None:
        record_failure(trial, lines, "The log ends without ELAPSED TIME.")
    elif not finished and re.search(r"Traceback \(most recent|ResourceExhaustedError", text):
        record_failure(trial, lines, "The log ends in an error.")
    else:
        trial.status, trial.duration_s = "succeeded" if finished else None, float(elapsed[1])
        record_progress(trial, replay(TfOfficial(), log, lines))
    if wrapper == "catstrace":
        trial.findings.append(_prompt_finding(parsed=any(log.parent.glob("catstrace-*"))))
    return trial


def _prompt_finding(parsed: bool) -> Finding:
    also = ", and the time that catstrace then took to parse the trace" if parsed else ""
    return Finding(
        code="includes_prompt",
        verdict="suspect" if parsed else "trusted",
        evidence=f"The elapsed time includes the wait at the script's prompt{also}.",
        remedy="Judge the tracer's cost by throughput, or measure the run again.",
    )


def _add_gpu_use(trial: Measurement, path: Path) -> None:
    """The file has a row a second for each of the host's GPUs, with neither the time nor the GPU."""
    rows = [row for line in read_lines(path) if (row := _GPU_ROW.fullmatch(line.strip()))]
    gpus = trial.gpu_count or 0
    during = rows[_MARGIN_S * gpus : -_MARGIN_S * gpus]
    if not during or not trial.duration_s or round(len(rows) / (trial.duration_s + 2 * _MARGIN_S)) != gpus:
        reason = "nvidia-smi's rows can't be matched to the job's GPUs and duration."
        trial.unmeasured |= dict.fromkeys(("gpu_util_mean_pct", "gpu_memory_max_bytes"), reason)
        return
    trial.gpu_util_mean_pct = fmean(int(row[1]) for row in during)
    trial.gpu_memory_max_bytes = float(max(int(row[2]) for row in during) * 2**20)


def _files_kept(log: Path, messages: Messages) -> Iterator[Path]:
    for file in filter(Path.is_file, sorted(log.parent.iterdir())):
        if file.stat().st_size <= _LARGEST_KEPT_BYTES:
            yield file
        else:
            messages.notice(f"{file}: over 100 MB, so it was not copied to the store")
