"""Reading a project's suites and fleet from YAML, with errors that name the file, the key and the fix."""

import re
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, ScalarEvent
from ruamel.yaml.parser import Parser

from benchfleet.errors import BadInput, located, suggest
from benchfleet.suite.base import SpelledScalar
from benchfleet.suite.fleet import Fleet
from benchfleet.suite.placeholders import as_text
from benchfleet.suite.suite import Suite, refuse_logins

MAX_FILE_BYTES = 1_000_000
_MAX_VALUES = 200_000
_MAX_DEPTH = 40
_QUOTED_TEXT = re.compile(r""" (['"])(?!<[a-z ]+>|.['"]|\\.['"]).*""")
_Block = TypeVar("_Block", bound=BaseModel)


def suite_files(include: Path) -> list[Path]:
    """Returns the YAML files in a project's `include/suites/`."""
    # Editors leave hidden lock and backup files beside the one being edited.
    files = (include / "suites").glob("[!.]*")
    return sorted(path for path in files if path.suffix.lower() in (".yaml", ".yml"))


def find_suite(name_or_path: str, include: Path) -> Path:
    """Returns the file at this path, or else the project's suite file of this name."""
    if Path(name_or_path).is_file():
        return Path(name_or_path).absolute()
    files = suite_files(include)
    for path in files:
        if name_or_path in (path.stem, path.name):
            return path
    names = suggest(name_or_path, (path.stem for path in files))
    raise BadInput(f"{name_or_path}: no such file, and no such suite in {include / 'suites'}; {names}")


def read_suite(path: Path) -> Suite:
    """Returns the suite in a file. It refuses one with credentials that a campaign would store."""
    suite = read_block(path, Suite, as_written=True)
    with located(path):
        suite.refuse_credentials()
    return suite


def read_fleet(include: Path) -> Fleet:
    """Returns the fleet in a project's `fleet.yaml`. Without that file, there is only `local`."""
    path = include / "fleet.yaml"
    fleet = read_block(path, Fleet, as_written=True) if path.exists() else Fleet()
    with located(path):
        refuse_logins(fleet.model_dump(), "")  # A campaign stores its hosts' entries.
    return fleet


class _AsWritten(SafeConstructor):
    """A YAML constructor that keeps how 2.10, 007, 1e-3, True and dates were typed, for commands."""

    def construct_spelled(self, node: Any) -> Any:
        if re.fullmatch(r"\d+\.\d+0|0\d+", node.value):
            return node.value
        value = SafeConstructor.yaml_constructors[node.tag](self, node)
        if as_text(value) == node.value:
            return value
        spelled = SpelledScalar(node.value)
        spelled.value = value
        return spelled


for _kind in ("bool", "int", "float"):
    _AsWritten.add_constructor(f"tag:yaml.org,2002:{_kind}", _AsWritten.construct_spelled)
_AsWritten.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


class _WithinLimits(Parser):
    """A YAML parser that limits a file's size with its aliases written out, which can be billions."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._anchors: dict[str, tuple[int, int]] = {}
        self._opened: list[tuple[str, int]] = []
        self._depths, self._count = [0], 0

    def get_event(self) -> Any:
        event, anchors, opened, depths = super().get_event(), self._anchors, self._opened, self._depths
        where = f"line {event.start_mark.line + 1}"
        if isinstance(event, CollectionStartEvent):
            opened.append((event.anchor, self._count))
            depths.append(0)
            self._count += 1
        elif isinstance(event, CollectionEndEvent):
            (anchor, before), depth = opened.pop(), depths.pop() + 1
            anchors[anchor], depths[-1] = (self._count - before, depth), max(depths[-1], depth)
        elif isinstance(event, ScalarEvent):
            anchors[event.anchor] = (size := 1 + len(event.value) // 100, 0)
            self._count += size
        elif isinstance(event, AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise BadInput(f"{where}: an alias is inside its own anchor; remove it")
            size, depth = anchors.get(event.anchor, (1, 0))
            self._count, depths[-1] = self._count + size, max(depths[-1], depth)
        if self._count > _MAX_VALUES:
            raise BadInput(f"{where}: over {_MAX_VALUES:,} values, counting what aliases repeat; use fewer")
        if len(opened) + depths[-1] > _MAX_DEPTH:
            raise BadInput(f"{where}: nested more than {_MAX_DEPTH} levels deep; flatten it")
        return event


def read_block(path: Path, block_type: type[_Block], as_written: bool = False) -> _Block:
    """Returns a YAML file as a validated model. Errors name the file."""
    with located(path):
        return validate_block(read_yaml(path, as_written), block_type)


def read_yaml(path: Path, as_written: bool = False) -> Any:
    """Returns a YAML file's data. With `as_written`, numbers and dates keep their spelling."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Parser = _WithinLimits
    yaml.Constructor = _AsWritten if as_written else SafeConstructor
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(f"larger than the limit of {MAX_FILE_BYTES:,} bytes; split it")
        text = path.read_text(encoding="utf-8-sig")
        document = yaml.load(text)
    except OSError as error:
        raise BadInput(f"can't be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput("is not UTF-8 text; save it as UTF-8") from None
    except MarkedYAMLError as error:
        # The library's own message quotes values and source lines, which can hold secrets.
        duplicate = isinstance(error, DuplicateKeyError)
        problem = (
            error.problem.partition(" with value")[0] if duplicate else _QUOTED_TEXT.sub("", error.problem)
        )
        fix = "remove one" if duplicate else "check the indentation (spaces only), brackets and quotes"
        fix += ", and replace the file's no-break spaces" if "\xa0" in text and not duplicate else ""
        raise BadInput(f"line {error.problem_mark.line + 1}: {problem}; {fix}") from None
    except BadInput:
        raise
    except (YAMLError, AssertionError, LookupError, TypeError, ValueError):
        raise BadInput("is not plain YAML; remove control characters, `%` lines and `!!` tags") from None
    return {} if document is None else document


def validate_block(document: Any, block_type: type[_Block]) -> _Block:
    """Returns data as a validated model, or raises BadInput with the wrong keys and their fixes."""
    try:
        return block_type.model_validate(document)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for problem in sorted(error.errors(), key=_is_wrong_branch):
            problems.setdefault(_key_of(problem, document), _fix_for(problem))
        # Each branch of a union complains; the one that got furthest is the one that the user meant.
        deepest = [
            f"{key}: {fix}" if key else fix
            for key, fix in list(problems.items())[:50]
            if not any(other.startswith((f"{key}.", f"{key}[")) for other in problems)
        ]
        raise BadInput("\n  ".join(deepest[:5])) from None


def _is_wrong_branch(problem: ErrorDetails) -> bool:
    return problem["type"].endswith(("_type", "_parsing")) or "expected" in problem["msg"]


def _key_of(problem: ErrorDetails, document: Any) -> str:
    key = ""
    for part in problem["loc"]:
        if isinstance(document, list) and isinstance(part, int):
            key, document = f"{key}[{part}]", document[part]
        elif isinstance(document, dict) and part in document:
            key, document = f"{key}.{part}", document[part]
    if problem["type"] == "missing":
        key += f".{problem['loc'][-1]}"
    return key.removeprefix(".")


def _fix_for(problem: ErrorDetails) -> str:
    if problem["type"] == "missing":
        return "is required; add it"
    if problem["type"] == "model_type":
        return "expected keys with values, as in `name: value`"
    return problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
