"""What the importers share."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from benchfleet.errors import BadInput
from benchfleet.schema.measurement import Measurement, Result
from benchfleet.schema.raw_format import DamagedFile, NewerFormat
from benchfleet.suite.base import canonical_json, digest
from benchfleet.suite.case import case_id


@dataclass(frozen=True)
class ImportOptions:
    """What the user knows and the files don't say."""

    host: str | None = None
    mode: Literal["train", "inference"] | None = None
    timezone: tzinfo = UTC
    date_order: Literal["dmy", "mdy"] | None = None
    decimal_mark: Literal[".", ","] | None = None
    encoding: str | None = None
    suite: str | None = None
    job: str | None = None


@dataclass
class Messages:
    problems: list[str] = field(default_factory=list)
    """Files and rows that were left out."""
    notices: list[str] = field(default_factory=list)

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """A bad file becomes a problem, so that the files beside it still load."""
        try:
            yield
        except (BadFile, DamagedFile, NewerFormat) as error:
            self.problems.append(str(error))
        except OSError as error:
            self.problems.append(f"{error.filename or path}: {error.strerror}")
        except ValidationError as error:
            problem = error.errors()[0]
            self.problems.append(f"{path}: {problem['loc'][0]}: {problem['msg']}")
        except (ValueError, OverflowError) as error:
            self.problems.append(f"{path}: {error}")


class BadFile(BadInput):
    def __init__(self, path: Path, line: int, cause: object) -> None:
        super().__init__(f"{path}, line {max(line, 1)}: {cause}")


@dataclass(frozen=True)
class ImportedTrial:
    """One trial, with the files that it was read from by the names that they are kept under."""

    measurement: Measurement
    files: Mapping[str, Path]
    folder: Path
    """The trials of one folder are one campaign."""


Reader = Callable[[Path, ImportOptions, Messages], Iterator[ImportedTrial]]


def new_trial(
    source: str, identity: object, job: str, parameters: dict[str, Any], **fields: Any
) -> Measurement:
    """`identity` is what tells this trial from any other. It holds no path, because files move."""
    suite = fields.pop("suite", source)
    parameters = {name: value for name, value in parameters.items() if value is not None}
    labels = {name: value for name, value in parameters.items() if name in Result.model_fields}
    return Measurement(
        trial_id=f"{source}-{digest(identity, 20)}",
        campaign_id="",
        case_id=case_id(suite, job, parameters),
        source=source,
        suite=suite,
        job=job,
        parameters=canonical_json(parameters),
        **labels | fields,
    )


def files_under(path: Path, name: str) -> list[Path]:
    """The files whose whole name matches, in the order that people count them: 2 before 10."""
    pattern = re.compile(name, re.I)
    files = [
        file
        for file in (path.rglob("*") if path.is_dir() else [path])
        if pattern.fullmatch(file.name) and not file.name.startswith(".") and not file.is_dir()
    ]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def read_lines(path: Path) -> list[str]:
    """A log can hold any bytes that its job printed."""
    return path.read_text(encoding="utf-8-sig", errors="replace").replace("\0", "").split("\n")
