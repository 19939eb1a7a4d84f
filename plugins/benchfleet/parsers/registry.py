"""The parser for each name that a job can give."""

from benchfleet.model.job import ParserChoice
from benchfleet.parsers.base import Parser
from benchfleet.parsers.dllogger import DlLogger
from benchfleet.parsers.jsonl import JsonLines
from benchfleet.parsers.keras import Keras
from benchfleet.parsers.mlperf import MlPerf
from benchfleet.parsers.regex import Regex
from benchfleet.parsers.tf_cnn_benchmarks import TfCnnBenchmarks
from benchfleet.parsers.tf_official import TfOfficial


def make_parser(choice: ParserChoice) -> Parser:
    """Raises BadInput for a pattern whose groups are not keys of an event."""
    match choice.name:
        case "jsonl":
            return JsonLines()
        case "tf_cnn_benchmarks":
            return TfCnnBenchmarks()
        case "keras":
            return Keras()
        case "tf_official":
            return TfOfficial()
        case "dllogger":
            return DlLogger(choice.throughput_unit)
        case "mlperf":
            return MlPerf()
        case "regex":
            return Regex(choice.pattern or "", choice.throughput_unit)
