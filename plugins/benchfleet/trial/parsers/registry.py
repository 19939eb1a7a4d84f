"""The parser for each name that a job can give."""

from __future__ import annotations

from collections.abc import Callable, Collection

from benchfleet.suite.job import ParserChoice, ParserName
from benchfleet.trial.parsers.base import Parser
from benchfleet.trial.parsers.deepspeed import DeepSpeed
from benchfleet.trial.parsers.dllogger import DlLogger
from benchfleet.trial.parsers.huggingface import HuggingFace
from benchfleet.trial.parsers.jsonl import JsonLines
from benchfleet.trial.parsers.keras import Keras
from benchfleet.trial.parsers.lightning import Lightning
from benchfleet.trial.parsers.megatron import Megatron
from benchfleet.trial.parsers.mlperf import MlPerf
from benchfleet.trial.parsers.nccl_tests import NcclTests
from benchfleet.trial.parsers.regex import Regex
from benchfleet.trial.parsers.tf_cnn_benchmarks import TfCnnBenchmarks
from benchfleet.trial.parsers.tf_official import TfOfficial
from benchfleet.trial.parsers.torchtitan import TorchTitan

_PARSERS: dict[ParserName, Callable[[ParserChoice], Parser]] = {
    "jsonl": lambda _: JsonLines(),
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


class AutoParser:
    """Stands in for a parser until the output has been recognised."""

    def __init__(self, choice: ParserChoice) -> None:
        self._choice = choice

    def become(self, name: ParserName | None) -> Parser:
        return _PARSERS[name or "jsonl"](self._choice)


def is_named(parser: Parser, name: ParserName) -> bool:
    return type(parser) is type(_PARSERS[name](ParserChoice()))


def make_parser(choice: ParserChoice, declared_metrics: Collection[str] = ()) -> Parser | AutoParser:
    """Raises BadInput for a pattern with no group, or with one that looks misspelt."""
    if choice.pattern is not None:
        return Regex(choice.pattern, choice.throughput_unit, declared_metrics)
    return AutoParser(choice) if choice.name == "auto" else _PARSERS[choice.name](choice)
