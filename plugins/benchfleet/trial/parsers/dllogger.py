"""NVIDIA's DLLogger, as JSON lines (`DLLL {…}`) or plain (`DLL <date> - <step> key : value unit`)."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field

from benchfleet.schema.event import Event
from benchfleet.trial.parsers.base import Parser, Unreadable

_PLAIN = re.compile(r"DLL \d{4}-\d\d-\d\d [\d:.]+ - (.*)")
_PLAIN_VALUE = re.compile(
    r"(\S+) +: +(-?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf))(?!\S)(?: +(\S+/s(?:ec)?)(?!\S)(?! +:))?"
)
_PLAIN_EPOCH = re.compile(r"(?:Training )?Epoch: (\d+)|\((\d+), ")
_RATE = re.compile(r"throughput|_per_sec(ond)?$|img/sec$|(?<![a-z])(?<!compute_)[if]ps$")
_EVALUATION = re.compile(r"(?<![a-z])(val|eval|test|infer)")
_LOSSES = ("final_loss", "average_loss", "train.loss", "train_loss", "loss", "total_loss", "step_loss")
_ACCURACIES = (
    *("val.top1", "eval_top1", "top1_accuracy", "best_accuracy", "eval_accuracy", "accuracy"),
    *("hr@10", "best_hr", "test_bleu", "bleu", "mAP"),
)


@dataclass(frozen=True)
class LogRecord:
    """One line of DLLogger, in either form."""

    numbers: dict[str, float]
    is_summary: bool = False
    """An empty step marks the figures of the whole run."""
    is_evaluation: bool = False
    """The step says so, as in `Validation Iteration: 10`."""
    epoch: int | None = None
    time: float | None = None
    units: dict[str, str] = field(default_factory=dict)


def read_record(line: str) -> LogRecord | None:
    """Returns the line's record, or None if it has none or only lists the parameters."""
    if (start := line.find("DLLL {")) >= 0:
        try:
            return _json_record(line[start + len("DLLL ") :])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            lost_key = "final" if '"step": []' in line else "throughput"
            raise Unreadable(f"this is not a DLLogger record: {error!r}", [lost_key]) from None
    if not (plain := _PLAIN.search(line)) or plain[1].startswith("PARAMETER"):
        return None
    values = list(_PLAIN_VALUE.finditer(plain[1]))
    step = re.split(r"\S+ +: ", plain[1], maxsplit=1)[0].strip()
    epoch = _PLAIN_EPOCH.match(step)
    # The date has no time zone, so it gives no time.
    return LogRecord(
        numbers={value[1]: float(value[2]) for value in values},
        is_summary=step in ("", "()", "[]", "Summary:"),
        is_evaluation=_EVALUATION.search(step.lower()) is not None,
        epoch=int(epoch[1] or epoch[2]) if epoch else None,
        units={value[1]: value[3] for value in values if value[3]},
    )


def _json_record(text: str) -> LogRecord | None:
    entry = json.JSONDecoder().raw_decode(text)[0]
    if entry["type"] == "METADATA":
        unit = entry["metadata"].get("unit")
        return LogRecord({}, units={entry["metric"]: unit} if unit else {})
    if (step := entry["step"]) == "PARAMETER":
        return None
    has_epoch = isinstance(step, list) and len(step) > 1 and isinstance(step[0], int)
    return LogRecord(
        numbers={key: value for key, value in entry["data"].items() if type(value) in (int, float)},
        is_summary=step in ([], ""),
        is_evaluation=_EVALUATION.search(str(step).lower()) is not None,
        epoch=step[0] if has_epoch else None,
        time=float(entry["timestamp"]),
    )


def _is_training_step(record: LogRecord) -> bool:
    if record.is_summary or record.is_evaluation or any(map(_EVALUATION.search, record.numbers)):
        return False
    return "accuracy" in record.numbers and any(key in _LOSSES or _RATE.search(key) for key in record.numbers)


class DlLogger(Parser):
    """Reads the training throughput, the loss and the accuracy, by the keys that NVIDIA's models use."""

    marker = "DLL"

    def __init__(self, throughput_unit: str | None = None) -> None:
        self._default_unit = throughput_unit
        self._units: dict[str, str] = {}
        self._step_rate_key: str | None = None
        self._trains = False

    def parse(self, line: str) -> list[Event]:
        if (record := read_record(line)) is None:
            return []
        self._units |= {key: unit for key, unit in record.units.items() if _RATE.search(key)}
        key = self._rate_key(record)
        loss = next((record.numbers[name] for name in _LOSSES if name in record.numbers), None)
        accuracy_key = next((name for name in _ACCURACIES if name in record.numbers), None)
        event = Event(
            epoch=record.epoch,
            throughput=record.numbers[key] if key else None,
            throughput_unit=self._unit(key) if key else None,
            final=record.is_summary and key is not None,
            loss=None if record.is_evaluation else loss,
            accuracy=record.numbers[accuracy_key] if accuracy_key else None,
            held_out=False if _is_training_step(record) else None,
            time=record.time,
        )
        return [] if (event.throughput, event.loss, event.accuracy) == (None, None, None) else [event]

    def _rate_key(self, record: LogRecord) -> str | None:
        keys = sorted(filter(_RATE.search, record.numbers), key=lambda key: key.startswith(("best", "max")))
        training = [key for key in keys if not record.is_evaluation and not _EVALUATION.search(key)]
        self._trains |= bool(training)
        if record.is_summary:  # Only in a job that never trained is the speed of evaluation the result.
            return next(iter(training if self._trains else keys), None)
        if self._step_rate_key is None and training:
            self._step_rate_key = training[0]
            return None  # The first window is warm-up.
        return self._step_rate_key if self._step_rate_key in training else None

    def _unit(self, key: str) -> str | None:
        if key in self._units:
            return self._units[key]
        if counted := re.search(r"([a-z]+)_per_sec", key):
            return f"{counted[1]}/s"
        return "images/s" if key.endswith(("ips", "img/sec")) else self._default_unit
