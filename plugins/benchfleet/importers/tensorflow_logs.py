"""The saved output of TensorFlow programs, as Lambda's benchmarks and the CaT study lay it out.

lambda   HOST.logs/DATA-UPDATE-PRECISION-Ngpus…/MODEL-BATCH/throughput/N, with thermal/N beside it
cat      MODEL-bsN-epN-DEPLOYMENT-DATE/, with log-….txt and info-….txt in it
"""

import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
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
from benchfleet.schema.measurement import Finding, Measurement
from benchfleet.schema.record import ParseStats
from benchfleet.trial.figures.findings import LOSS_DIVERGED, findings_of_report, make_finding
from benchfleet.trial.figures.job_report import JobReport
from benchfleet.trial.parsers.base import EventReader, Parser
from benchfleet.trial.parsers.tensorflow import TfCnnBenchmarks, TfOfficial

_LAMBDA_FOLDERS = re.compile(
    r"(?P<data>[a-z]+)-(?P<update>\w+)-(?P<precision>\w+)-(?P<gpus>\d+)gpus"
    r"(?P<distortions>-distortions)?(?P<inference>-inference)?/(?P<model>.+)-(?P<batch_size>\d+)"
)
_DEVICE = re.compile(r"device: \d+, name: (.+?), pci bus id")
_STEP_TIME = re.compile(r"images/sec: .* (\d{10})\s*$", re.M)
_TIMES_AND_RATES = re.compile(r"\d\d:\d\d:\d\d\.\d+|\b\d{10}\b|images/sec: \S+")
_THERMAL_ROW = re.compile(r"(\d{10}), *[^,]*,(.*)")
_CAT_LOG_NAME = (
    r"log-((?P<model>.+)-bs(?P<batch>\d+)-ep(?P<epochs>\d+)-(?P<tracer>.+)-(?P<date>[\d_]+-[\d_]+))\.txt"
)
_GPU_ROW = re.compile(r"(\d+) ?%, .*, (\d+) ?MiB")
_MARGIN_S = 10  # CaT's readings of the GPUs start this long before the job, and end this long after it.
_LARGEST_KEPT_BYTES = 100_000_000
# Not "ran out of memory": the allocator warns of that in runs that go on to finish.
_OUT_OF_MEMORY = re.compile(
    r"ResourceExhaustedError|Resource exhausted: |RESOURCE_EXHAUSTED|OOM when allocating"
)


def read_lambda(path: Path, options: ImportOptions, messages: Messages) -> Iterator[ImportedTrial]:
    """Yields a trial for each of Lambda's throughput logs, with its host's metadata and temperatures."""
    for log in files_under(path, r"\d+"):
        if log.parent.name != "throughput":
            continue
        with messages.reading(log):
            lines = read_lines(log)
            trial = _lambda_trial(log, lines)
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


def _lambda_trial(log: Path, lines: list[str]) -> Measurement:
    if not (case := _LAMBDA_FOLDERS.fullmatch("/".join(log.parts[-4:-2]))):
        raise ValueError("expected folders named like syn-replicated-fp32-1gpus/resnet50-64 above this log")
    text = "\n".join(lines)
    if not re.search(r"tensorflow|images/sec|Traceback|Error", text, re.I):
        raise BadFile(log, 1, "this is not the output of tf_cnn_benchmarks")
    parser = TfCnnBenchmarks()
    report = _job_report(parser, log, lines)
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
        framework_version=report.framework_version,
        repetition=int(log.name),
        started_at=datetime.fromtimestamp(int(first_step[1]), UTC) if first_step else None,
        gpu_name=", ".join(sorted(set(_DEVICE.findall(text)))) or None,
    )
    if report.marks and report.marks[-1].phase == "teardown":
        trial.status = "succeeded"
        _record_report(trial, report)
    else:
        _record_failure(trial, lines, "The log ends without `total images/sec`.")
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
    """Adds the start and the highest temperature. The file's throughput is the previous run's at first."""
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
        reason = f"The thermal log lists {listed} GPUs, and not which of them ran."
        trial.unmeasured["gpu_temp_max_c"] = reason
        return
    readings = (cell for _, cells in rows for cell in cells if re.fullmatch(r"\d+(\.\d+)?", cell))
    trial.gpu_temp_max_c = max(map(float, readings), default=None)


def read_cat(path: Path, options: ImportOptions, messages: Messages) -> Iterator[ImportedTrial]:
    """Yields a trial for each of CaT's logs, with its GPUs' use and its host from the files beside it."""
    for log in files_under(path, _CAT_LOG_NAME):
        with messages.reading(log):
            trial = _cat_trial(log, options)
            for telemetry in log.parent.glob("nvidia-smi-*.csv"):
                with messages.reading(telemetry):
                    _add_gpu_use(trial, telemetry)
            for dstat in log.parent.glob("dstat-*.csv"):
                if host := re.search(r'"Host:","([^"]+)"', "\n".join(read_lines(dstat)[:10])):
                    trial.host = trial.hostname = host[1]
            files = {"output.log" if file == log else file.name: file for file in _files_kept(log, messages)}
            yield ImportedTrial(trial, files, log.parent.parent)


def _cat_trial(log: Path, options: ImportOptions) -> Measurement:
    name = re.fullmatch(_CAT_LOG_NAME, log.name, re.I)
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
        _record_failure(trial, lines, "The log ends without ELAPSED TIME.")
    elif not finished and re.search(r"Traceback \(most recent|ResourceExhaustedError", text):
        _record_failure(trial, lines, "The log ends in an error.")
    else:
        trial.status, trial.duration_s = "succeeded" if finished else None, float(elapsed[1])
        _record_report(trial, _job_report(TfOfficial(), log, lines))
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
    """Adds utilisation and memory from a file with a row a second for each GPU, and no time or GPU in it."""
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


def _job_report(parser: Parser, path: Path, lines: list[str]) -> JobReport:
    reader, report = EventReader(parser), JobReport()
    for number, text in enumerate(lines, 1):
        try:
            for event in (event for line in reader.lines(f"{text}\n") for event in reader.events(line)):
                if event.throughput is not None and not math.isfinite(event.throughput):
                    raise ValueError(f"the throughput is {event.throughput}")
                report.add(event, None)
        except ValueError as error:
            raise BadFile(path, number, error) from None
    return report


def _record_report(trial: Measurement, report: JobReport) -> None:
    if throughput := report.throughput(None):
        trial.throughput, trial.throughput_method = throughput.value, throughput.method
        trial.throughput_unit, trial.throughput_outlier_ratio = throughput.unit, throughput.outlier_ratio
    else:
        trial.unmeasured["throughput"] = report.why_no_throughput
    trial.samples, trial.loss, trial.accuracy = report.samples, report.scores.loss, report.scores.accuracy
    if report.scores.loss_diverged:
        trial.unmeasured["loss"] = why = "The last loss in the log is not a number."
        # Published tables include such runs.
        trial.findings.append(make_finding(LOSS_DIVERGED, why, only_informs=True))
    trial.findings += (make_finding(*doubt) for doubt in findings_of_report(report, ParseStats(), None))


def _record_failure(trial: Measurement, lines: list[str], reason: str) -> None:
    out_of_memory = next((line.strip()[:300] for line in lines if _OUT_OF_MEMORY.search(line)), None)
    trial.status = "out_of_memory" if out_of_memory else "failed"
    trial.status_reason = out_of_memory or reason
    trial.unmeasured |= dict.fromkeys(("throughput", "duration_s"), "The run did not finish.")
