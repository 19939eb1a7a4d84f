"""What all importers share: the user's options, messages about bad files, and making a trial."""

import re
from collections.abc import Iterator, Mapping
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
    """The options of an import: what the user knows and the files don't say."""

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
    """The problems and notices that an import has for its user."""

    problems: list[str] = field(default_factory=list)
    """Files and rows that were left out."""
    notices: list[str] = field(default_factory=list)

    def notice(self, text: str) -> None:
        """Adds a notice, unless it is there already."""
        if text not in self.notices:
            self.notices.append(text)

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Returns a context in which a bad file becomes a problem, so that the files beside it still load."""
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
    """An error at one line of an imported file."""

    def __init__(self, path: Path, line: int, cause: object) -> None:
        super().__init__(f"{path}, line {max(line, 1)}: {cause}")


@dataclass(frozen=True)
class ImportedTrial:
    """A trial that an importer has read, with its source files by their names in the store."""

    measurement: Measurement
    files: Mapping[str, Path]
    folder: Path
    """The folder that it was found in. The trials of one folder are one campaign."""


def new_trial(
    source: str, identity: object, job: str, parameters: dict[str, Any], **fields: Any
) -> Measurement:
    """Returns a trial whose id is a digest of `identity`. That must hold no path, because files move."""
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


def files_under(path: Path, name_pattern: str) -> list[Path]:
    """Returns the files at or below a path whose whole name matches, in natural order: 2 before 10."""
    pattern = re.compile(name_pattern, re.I)
    files = [
        file
        for file in (path.rglob("*") if path.is_dir() else [path])
        if pattern.fullmatch(file.name) and not file.name.startswith(".") and not file.is_dir()
    ]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def read_lines(path: Path) -> list[str]:
    """Returns a text file's lines. Bad bytes are replaced, since a log holds whatever its job printed."""
    return path.read_text(encoding="utf-8-sig", errors="replace").replace("\0", "").split("\n")
