"""A YAML file as a typed block, or an error with the file, the key and the fix."""

import re
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from benchfleet.model.errors import BadInput, located

MAX_FILE_BYTES = 1_000_000
Block = TypeVar("Block", bound=BaseModel)


class _AsWritten(SafeConstructor):
    """Version 2.10, id 007 and a date must reach a command as they were typed."""

    def construct_number(self, node: Any) -> Any:
        if re.fullmatch(r"\d+\.\d+0|0\d+", node.value):
            return node.value
        return self.construct_yaml_int(node) if node.tag.endswith("int") else self.construct_yaml_float(node)


_AsWritten.add_constructor("tag:yaml.org,2002:int", _AsWritten.construct_number)
_AsWritten.add_constructor("tag:yaml.org,2002:float", _AsWritten.construct_number)
_AsWritten.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def read_block(path: Path, block_type: type[Block]) -> Block:
    with located(path):
        return to_block(read_yaml(path), block_type)


def read_yaml(path: Path) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _AsWritten
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(f"larger than the limit of {MAX_FILE_BYTES:,} bytes; split it")
        document = yaml.load(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise BadInput(f"can't be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput("is not UTF-8 text; save it as UTF-8") from None
    except MarkedYAMLError as error:
        # The library's own message quotes values and source lines, which can hold secrets.
        duplicate = isinstance(error, DuplicateKeyError)
        problem = error.problem.partition(" with value")[0] if duplicate else error.problem
        fix = "remove one" if duplicate else "check the indentation (spaces only), brackets and quotes"
        raise BadInput(f"line {error.problem_mark.line + 1}: {problem}; {fix}") from None
    except (YAMLError, RecursionError, TypeError, ValueError) as error:
        raise error if isinstance(error, BadInput) else BadInput(f"is not valid YAML: {error}") from None
    return {} if document is None else document


def to_block(document: Any, block_type: type[Block]) -> Block:
    try:
        return block_type.model_validate(document)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for problem in sorted(error.errors(), key=_is_wrong_branch):
            problems.setdefault(_key(problem, document), _fix(problem))
        # Each branch of a union complains; the one that got furthest is the one that the user meant.
        deepest = [
            f"{key}: {fix}" if key else fix
            for key, fix in list(problems.items())[:50]
            if not any(other.startswith((f"{key}.", f"{key}[")) for other in problems)
        ]
        raise BadInput("\n  ".join(deepest[:5])) from None


def _is_wrong_branch(problem: ErrorDetails) -> bool:
    return problem["type"].endswith("_type") or "expected" in problem["msg"]


def _key(problem: ErrorDetails, document: Any) -> str:
    key = ""
    for part in problem["loc"]:
        if isinstance(document, list) and isinstance(part, int):
            key, document = f"{key}[{part}]", document[part]
        elif isinstance(document, dict) and part in document:
            key, document = f"{key}.{part}", document[part]
    if problem["type"] == "missing":
        key += f".{problem['loc'][-1]}"
    return key.removeprefix(".")


def _fix(problem: ErrorDetails) -> str:
    if problem["type"] == "missing":
        return "is required; add it"
    if problem["type"] == "model_type":
        return "expected keys with values, as in `name: value`"
    return problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
