"""Lightning's progress bars, and any training loop under tqdm. Both count batches, not samples or updates."""

from __future__ import annotations

import re
from collections.abc import Mapping
from statistics import median

from benchfleet.schema.event import Event
from benchfleet.schema.metrics import is_own_name
from benchfleet.trial.parsers.base import NUMBER
from benchfleet.trial.parsers.tqdm_bars import BarKind, BarParser, Drawing, read_drawing

RICH_BAR = r"Epoch (\d+)(?:/-?\d+)? +[━╸╺ -]{0,200}\d+/(?:\d+|--) +[\d:-]+ • [\d:-]+ +(\d+\.\d+)it/s"
_RICH_BAR = re.compile(RICH_BAR)
_LIGHTNINGS_OWN = re.compile(r"(?:Training|Sanity Checking): (?:\| +\| 0/\?|0it) |, v_num=|TPU available: ")
_TRAINS = re.compile(r"train|epoch|step|iter|loss", re.I)
_DOES_NOT_TRAIN = re.compile(
    r"(?<![a-z])(e?val|test|sanity|predict|(down)?load|generat|map|sav|tokeni)", re.I
)
# Lightning pads short numbers with zeros, even `nan` and `inf`.
_SCORE = re.compile(rf"(?<![\w./-])([\w./-]{{1,64}})(?:=|: )({NUMBER})(?:(?<=[nf])\.0*)?(?![\w.])")
_LOSSES = ("loss", "train_loss", "train/loss", "train_loss_step", "train/loss_step")
_HELD_OUT_ACCURACY = re.compile(r"(val|valid|eval|test)[_/]acc(uracy)?(_epoch)?")
_STEP_UNITS = ("it", "batch", "step", "steps", "iter")
# Rich draws two decimals. From this rate up, that costs at most 2%.
_LEAST_PRECISE_RATE = 0.25
_TOO_SHORT = "The bar ran too briefly to tell its steady pace from its start-up and validation."


class Lightning(BarParser):
    """Reads the rate and the scores of the bar, tqdm's or Rich's, whose label or scores show training."""

    def __init__(self) -> None:
        super().__init__()
        self._training: BarKind | None = None
        self._postfix = ""
        self._rich_rate: float | None = None
        self._rich_lines: list[str] = []
        self._is_in_rich_bar = False

    def parse(self, line: str) -> list[Event]:
        if self.are_smoothed and _LIGHTNINGS_OWN.search(line):
            self.are_smoothed = False
        if "it/s" in line and (rich := _RICH_BAR.search(line)):
            self._rich_rate, self._rich_lines = float(rich[2]) or self._rich_rate, [line[rich.end() :]]
            self._is_in_rich_bar = True
            return []
        # Rich wraps the scores onto further lines.
        self._is_in_rich_bar &= line.startswith(" " * 20) and len(self._rich_lines) < 100
        if self._is_in_rich_bar:
            self._rich_lines.append(line)
        if not (drawing := read_drawing(line)):
            return []
        kind = self.follow(drawing)
        if self._training is None and kind.windows and _says_it_trains(drawing):
            self._training = kind
        if kind is not self._training:
            if self._training is None and _says_it_trains(drawing):
                self._postfix = drawing.postfix or self._postfix
            return []
        events = [self._window(kind) for _ in range(len(kind.windows))]
        postfix, self._postfix = self._postfix, drawing.postfix or self._postfix
        # Scores are drawn at every step. Those at a window's end, and new ones from validation, are enough.
        if self._postfix != postfix and (events or kind.was_paused):
            events.append(_scores(self._postfix))
        return events

    def finish(self) -> list[Event]:
        scores = _scores(" ".join(" ".join(self._rich_lines).split()) or self._postfix)
        return [scores] if self._training else [scores, self._only_figure()]

    def _window(self, kind: BarKind) -> Event:
        rate, resumes = kind.take_window()
        return Event(throughput=rate, throughput_unit=_unit(kind), resumes=resumes)

    def _only_figure(self) -> Event:
        if rate := self._rich_rate:
            if rate < _LEAST_PRECISE_RATE:
                return Event(caveat="Rich's bar rounds so slow a rate too coarsely.")
            return Event(throughput=rate, throughput_unit="it/s", final=True)
        drawn = [kind for kind in self.kinds.values() if kind.bar.last.rate]
        kinds = [kind for kind in drawn if _says_it_trains(kind.bar.last)]
        nameless = [kind for kind in drawn if not kind.bar.last.label and kind.bar.last.unit in _STEP_UNITS]
        timed = [kind for kind in nameless if kind.windows]
        # A bar of epochs may be the only one with a name. It has no windows, as the inner bar interrupts it.
        if len(timed) == 1:
            return Event(throughput=median(timed[0].windows), throughput_unit=_unit(timed[0]), final=True)
        if len(nameless) > 1:
            return Event(caveat="Several bars have no name. Give training's `desc='train'`.")
        if not (kinds := kinds + nameless):
            return Event()
        kind = max(kinds, key=lambda kind: kind.bar.last.rate or 0)
        return Event(throughput=kind.bar.last.rate, throughput_unit=_unit(kind), caveat=_TOO_SHORT)


def _says_it_trains(drawing: Drawing) -> bool:
    if _DOES_NOT_TRAIN.search(re.sub(r"\S*(loss|acc)\S*", "", drawing.label)):
        return False
    return _TRAINS.search(drawing.label) is not None or any(map(_numbers(drawing.postfix).get, _LOSSES))


def _unit(kind: BarKind) -> str:
    return f"{kind.bar.last.unit}/s"


def _numbers(text: str) -> Mapping[str, float]:
    return {name: float(value) for name, value in _SCORE.findall(text)}


def _scores(text: str) -> Event:
    numbers = _numbers(text)
    loss = next((name for name in _LOSSES if name in numbers), "")
    accuracy = next(filter(_HELD_OUT_ACCURACY.fullmatch, numbers), "")
    others = (name for name in filter(is_own_name, numbers) if name not in (loss, accuracy, "v_num"))
    metrics = {name: numbers[name] for name in others}
    return Event(loss=numbers.get(loss), accuracy=numbers.get(accuracy), held_out=True, metrics=metrics)
