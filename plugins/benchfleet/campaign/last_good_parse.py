"""What the DAGs keep when a suite or the fleet file is broken.

Airflow stops scheduling a DAG that a parse leaves out, even in the middle of a run. So each parse notes the
names, schedules and queues that it read, and a later parse falls back on them.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, TypeAdapter

from benchfleet.atomic import write_atomically
from benchfleet.errors import BadInput
from benchfleet.settings import Settings
from benchfleet.suite.base import Name, Timezone, digest
from benchfleet.suite.files import MAX_FILE_BYTES, read_suite, read_yaml
from benchfleet.suite.fleet import Fleet, Host, Ssh, lane_names
from benchfleet.suite.suite import Schedule, Suite, Target, Targets

_TOP_LEVEL_LINE = re.compile(r"""^(name|schedule|timezone)[ \t]*:[ \t"']*([^"'#\n]*)""", re.MULTILINE)


class SuiteOutline(BaseModel):
    """What a suite's DAG needs to keep its id, its schedule and its alerts."""

    name: str
    schedule: str | None = None
    timezone: str = "UTC"
    notify: list[Target] = []
    """The targets that don't hold a URL, which can be a secret."""


class SuiteFile(NamedTuple):
    """A suite's file, with either its suite or its error."""

    path: Path
    name: str
    """What its DAG is named after. No other file has it."""
    suite: Suite | None
    error: str = ""


class LastGoodParse(BaseModel):
    """The suites' outlines and the lanes' queues, as a project's files last gave them."""

    suites: dict[str, SuiteOutline] = {}
    """By the file's name."""
    queues: dict[str, str | None] = {}
    """By lane."""

    @classmethod
    def load(cls, settings: Settings) -> Self:
        """Returns the project's saved record, or an empty one."""
        with suppress(OSError, ValueError):
            return cls.model_validate_json(_file(settings).read_bytes())
        return cls()

    def save(self, settings: Settings) -> None:
        """Saves the record under benchfleet's home, if that can be written."""
        with suppress(OSError):  # With a read-only home, only what a broken file still says is kept.
            write_atomically(_file(settings), self.model_dump_json().encode())

    def read_suites(self, paths: Iterable[Path]) -> list[SuiteFile]:
        """Returns what each file holds. Of files with one name, all but the original are broken.

        The original is the one that had the name before, or else the one whose file is named after it.
        """

        def likeness_to_a_copy(file: SuiteFile) -> tuple[bool, bool, bool, int]:
            had_the_name = file.path.name in self.suites and self.suites[file.path.name].name == file.name
            return not had_the_name, file.path.stem != file.name, not file.suite, len(file.path.name)

        files: dict[str, SuiteFile] = {}
        copies = []
        for file in sorted(map(self._read, paths), key=likeness_to_a_copy):
            if (original := files.setdefault(file.name, file)) is not file:
                taken = f"{file.path}: name: {original.path.name} is also named {file.name!r}; rename one"
                copies.append((file.path, file.error or taken))
        for path, error in copies:
            name = self.of_broken_suite(path).name
            while name in files:
                name += f".{_name_from_file(path)}"
            files[name] = SuiteFile(path, name, None, error)
        return list(files.values())

    def _read(self, path: Path) -> SuiteFile:
        try:
            suite = read_suite(path)
        except Exception as error:  # An import error would make every DAG from the factory's file stale.
            return SuiteFile(path, self.of_broken_suite(path).name, None, message_of(path, error))
        return SuiteFile(path, suite.name, suite)

    def of_broken_suite(self, path: Path) -> SuiteOutline:
        """Returns a broken suite's outline, from what its file still says and from this record.

        Its earlier name comes first, since a running campaign needs the DAG of that name.
        """
        document, earlier = _legible_keys(path), self.suites.get(path.name)

        def valid(key: str, kind: Any) -> Any:
            with suppress(ValueError, KeyError, TypeError):
                return TypeAdapter(kind).validate_python(document[key])

        earlier = earlier or SuiteOutline(name=valid("name", Name) or _name_from_file(path))
        return SuiteOutline(
            name=earlier.name,
            schedule=valid("schedule", Schedule) or earlier.schedule,
            timezone=valid("timezone", Timezone) or earlier.timezone,
        )

    def targets_of(self, broken_suite: Path) -> list[Target]:
        """Returns whom to tell of a broken suite: its file's `notify` if legible, else the recorded one."""
        with suppress(ValueError, KeyError, TypeError):
            return TypeAdapter(Targets).validate_python(_legible_keys(broken_suite)["notify"])
        return self.suites[broken_suite.name].notify if broken_suite.name in self.suites else []

    def queues_now(self, include: Path, fleet: Callable[[], Fleet]) -> dict[str, str | None]:
        """Returns each lane's queue. For a broken fleet, these are the recorded and the legible ones."""
        with suppress(BadInput):  # Each suite's DAG shows the error.
            return _queues(fleet())
        legible = Fleet()
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            entries = read_yaml(include / "fleet.yaml")["hosts"].items()
            legible = Fleet(hosts={name: _with_its_queue(entry or {}) for name, entry in entries})
        return _queues(legible) | self.queues


def _with_its_queue(entry: dict[str, Any]) -> Host:
    """Returns an entry with only what decides its queue. A remote host's tasks run on the default one."""
    is_remote = not entry.keys().isdisjoint(("ssh", "slurm", "kubernetes", "nodes"))
    return Host(queue=entry.get("queue"), ssh=Ssh(target="unread") if is_remote else None)


def message_of(path: Path, error: Exception) -> str:
    """Returns what to tell a user of an error in a suite's file."""
    return str(error) if isinstance(error, BadInput) else f"{path}: {error!r}"


def _name_from_file(path: Path) -> str:
    """Returns a name for a suite whose own can't be read."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", path.stem)


def _legible_keys(suite_file: Path) -> Any:
    with suppress(BadInput):
        return read_yaml(suite_file, as_written=True)
    with suppress(OSError), suite_file.open(encoding="utf-8-sig", errors="replace") as file:
        return {key: text.strip() for key, text in _TOP_LEVEL_LINE.findall(file.read(MAX_FILE_BYTES))}
    return {}


def _queues(fleet: Fleet) -> dict[str, str | None]:
    return {
        lane: fleet.queue(host)
        for host, entry in fleet.all_hosts().items()
        for lane in lane_names(host, entry.max_parallel)
    }


def _file(settings: Settings) -> Path:
    return settings.home / "outlines" / f"{digest(settings.include)}.json"
