"""The parser for each name that a job can give, and how `auto` recognises a log."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection

from benchfleet.suite.job import ParserChoice, ParserName
from benchfleet.trial.parsers.base import Parser, without_colours
from benchfleet.trial.parsers.deepspeed import PIPELINE, TIMER, DeepSpeed
from benchfleet.trial.parsers.dllogger import DlLogger
from benchfleet.trial.parsers.huggingface import HuggingFace
from benchfleet.trial.parsers.jsonl import JsonLines
from benchfleet.trial.parsers.keras import Keras
from benchfleet.trial.parsers.lightning import RICH_BAR, Lightning
from benchfleet.trial.parsers.megatron import Megatron
from benchfleet.trial.parsers.mlperf import MlPerf
from benchfleet.trial.parsers.nccl_tests import NcclTests
from benchfleet.trial.parsers.regex import Regex
from benchfleet.trial.parsers.tensorflow import TfCnnBenchmarks, TfOfficial
from benchfleet.trial.parsers.torchtitan import STEP, TorchTitan

_OWN_PHASE = re.compile(rb'"phase": ?"(?:setup|warmup|train|inference)"')
_TQDM_RATE = (
    r" \[[\d:]{5,12}(?:<[\d:?]{1,12})?, {1,5}[\d.]{1,12} ?(?:s/(?:it|batch|step)|(?:it|batch|step)/s)"
)
# Each sign is a line that its parser reads figures from. A framework comes before what it is built on:
# Trainer draws tqdm's bars and can run on DeepSpeed, and the official models draw Keras's.
_SIGNS: list[tuple[ParserName, str]] = [
    ("jsonl", _OWN_PHASE.pattern.decode()),
    ("mlperf", r":::ML(?:LOG|L|Pv0\.5\.0) .{0,300}run_start"),
    ("megatron", r"iteration +\d+/ *\d+ \|.{0,200}elapsed time per iteration \(m?s\)"),
    ("torchtitan", STEP),
    ("huggingface", r"\{'loss': .{0,300}'(?:learning_rate|epoch)': |'train_samples_per_second': "),
    ("tf_cnn_benchmarks", r"images/sec: \S+ \+/- \S+ \(jitter|total images/sec: \d"),
    ("tf_official", r"TimeHistory: \S+ seconds|'global step':.{0,200}'examples_per_second'"),
    ("dllogger", r'DLLL \{"|DLL \d{4}-\d\d-\d\d [\d:.]+ - '),
    ("jsonl", r'"(?:throughput|tokens_per_s|step_time_s)": ?\d'),
    ("lightning", rf"{RICH_BAR}|, v_num="),
    ("deepspeed", PIPELINE),
    ("deepspeed", TIMER),
    ("keras", r"/\d+ (?:\[[=>.]{1,100}\] - |━{1,100} |- )\d+s\b.{0,60} - \w+: |\nepoch,[\w,]{0,300}loss"),
    ("lightning", rf"{_TQDM_RATE}.{{0,100}}loss="),
    ("lightning", rf"\n[^\n|]{{0,60}}(?i:train|epoch|step|iter|loss).{{0,200}}{_TQDM_RATE}"),
    # A training job may test its network first.
    ("nccl_tests", r"algbw +busbw|# Avg bus bandwidth"),
    ("jsonl", r'"(?:samples|tokens|loss|accuracy)": ?\d'),
    ("lightning", rf"\n(?: {{0,2}}\d{{1,3}}%\|[^|]{{0,200}}\| \d+/\d+|\d+it){_TQDM_RATE}"),
]
_PATTERNS = [(name, re.compile(sign)) for name, sign in _SIGNS]
_PARSERS: dict[ParserName, Callable[[ParserChoice], Parser]] = {
    "jsonl": lambda choice: JsonLines(choice.work_of),
    "tf_cnn_benchmarks": lambda _: TfCnnBenchmarks(),
    "keras": lambda _: Keras(),
    "tf_official": lambda _: TfOfficial(),
    "dllogger": lambda choice: DlLogger(choice.throughput_unit),
    "mlperf": lambda _: MlPerf(),
    "huggingface": lambda _: HuggingFace(),
    "lightning": lambda _: Lightning(),
    "megatron": lambda _: Megatron(),
    "torchtitan": lambda _: TorchTitan(),
    "deepspeed": lambda _: DeepSpeed(),
    "nccl_tests": lambda _: NcclTests(),
}


def make_parser(choice: ParserChoice, declared_metrics: Collection[str] = ()) -> Parser | AutoParser:
    """Returns a new parser for a job. Raises BadInput for a pattern with no group, or a misspelt one."""
    if choice.pattern is not None:
        return Regex(choice.pattern, choice.throughput_unit, declared_metrics, choice.work_of)
    return AutoParser(choice) if choice.name == "auto" else _PARSERS[choice.name](choice)


class AutoParser:
    """Stands in for a parser until the output has been recognised."""

    def __init__(self, choice: ParserChoice) -> None:
        self._choice = choice

    def become(self, name: ParserName | None) -> Parser:
        """Returns the parser of this name, or the one for JSON lines if nothing was recognised."""
        return _PARSERS[name or "jsonl"](self._choice)


def is_named(parser: Parser, name: ParserName) -> bool:
    """Returns whether the parser is the one of this name."""
    return type(parser) is type(_PARSERS[name](ParserChoice()))


def recognise_parser(output: str) -> ParserName | None:
    """Returns the name of the parser that the output is for, or None."""
    plain = "\n" + without_colours(output).replace("\r", "\n")
    return next((name for name, pattern in _PATTERNS if pattern.search(plain)), None)


def is_surely_jsonl(output: bytes) -> bool:
    """Returns whether the output has the sign of JSON lines that no later line can outrank."""
    return _OWN_PHASE.search(output) is not None
