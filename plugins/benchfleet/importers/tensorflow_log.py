"""What importers read from a TensorFlow program's saved output."""

import math
import re
from pathlib import Path

from benchfleet.importers.base import BadFile
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.record import ParseStats
from benchfleet.trial.figures.findings import findings_of_report, make_finding
from benchfleet.trial.figures.job_report import JobReport
from benchfleet.trial.parsers.base import EventReader, Parser

# Not "ran out of memory": the allocator warns of that in runs that go on to finish.
_OUT_OF_MEMORY = re.compile(
    r"ResourceExhaustedError|Resource exhausted: |RESOURCE_EXHAUSTED|OOM when allocating"
)


def replay(parser: Parser, path: Path, lines: list[str]) -> JobReport:
    reader, progress = EventReader(parser), JobReport()
    for number, text in enumerate(lines, 1):
        try:
            for event in (event for line in reader.lines(f"{text}\n") for event in reader.events(line)):
                if event.throughput is not None and not math.isfinite(event.throughput):
                    raise ValueError(f"the throughput is {event.throughput}")
                progress.add(event, None)
        except ValueError as error:
            raise BadFile(path, number, error) from None
    return progress


def record_progress(trial: Measurement, progress: JobReport) -> None:
    if throughput := progress.throughput(None):
        trial.throughput, trial.throughput_method = throughput.value, throughput.method
        trial.throughput_unit, trial.throughput_outlier_ratio = throughput.unit, throughput.outlier_ratio
    else:
        trial.unmeasured["throughput"] = progress.why_no_throughput
    trial.samples, trial.loss, trial.accuracy = (
        progress.samples,
        progress.scores.loss,
        progress.scores.accuracy,
    )
    if progress.scores.loss_diverged:
        trial.unmeasured["loss"] = "The last loss in the log is not a number."
    trial.findings += (make_finding(*doubt) for doubt in findings_of_report(progress, ParseStats(), None))


def record_failure(trial: Measurement, lines: list[str], reason: str) -> None:
    out_of_memory = next((line.strip()[:300] for line in lines if _OUT_OF_MEMORY.search(line)), None)
    trial.status = "out_of_memory" if out_of_memory else "failed"
    trial.status_reason = out_of_memory or reason
    trial.unmeasured |= dict.fromkeys(("throughput", "duration_s"), "The run did not finish.")
