"""The parser for each name that a job can give."""

from benchfleet.model.job import ParserChoice
from benchfleet.parsers.base import Parser
from benchfleet.parsers.jsonl import JsonLines


def make_parser(choice: ParserChoice) -> Parser:
    return JsonLines()
