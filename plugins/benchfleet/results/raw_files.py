"""A trial's raw files in the store."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Self

from benchfleet.schema.measurement import Measurement
from benchfleet.schema.raw_format import MEASUREMENT_FILE, NODES_FOLDER, decode, node_folder
from benchfleet.store.raw import Store, trial_key

_LOCAL = "file://"


@dataclass(frozen=True)
class RawFiles:
    """The folder of one trial in the store."""

    store: Store
    key: str
    trial_id: str

    @classmethod
    def of(cls, store: Store, trial: Any) -> Self:
        """Returns the folder of a row of `results`.

        `raw_uri` is not followed: the store may have moved, and a row must not lead outside it.
        """
        imported = f"imports/trials/{trial.trial_id}"
        is_imported = (trial.raw_uri or "").endswith(imported)
        return cls(
            store, imported if is_imported else trial_key(trial.campaign_id, trial.trial_id), trial.trial_id
        )

    def of_node(self, rank: int) -> Self:
        """Returns the folder of the trial's node of this rank. That of rank 0 is the trial's own."""
        return replace(self, key=f"{self.key}/{node_folder(rank)}".removesuffix("/"))

    def names(self) -> list[str]:
        """Returns the names of its files, without `files/` and `nodes/`, which the measurement lists."""
        return [name for name in self.store.children(self.key) if name not in ("files", NODES_FOLDER)]

    def why_missing(self, raw_uri: str | None) -> str | None:
        """Returns where to find a trial that was stored at `raw_uri`, if this store has none of its files."""
        if not raw_uri or self.store.children(self.key):
            return None
        return (
            f"The raw files of {self.trial_id} were stored at {raw_uri}, and are not in the store at "
            f"{self.store.uri('')}. Set BENCHFLEET_STORE to the store that has them."
        )

    def open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Opens one of its files. Raises FileNotFoundError for anything but a file inside the store."""
        key = f"{self.key}/{name}"
        if ".." in key.split("/") or "\0" in key:
            raise FileNotFoundError(name)
        if (uri := self.store.uri(key)).startswith(_LOCAL):
            # A job can leave a symbolic link among its files.
            path, root = (Path(u.removeprefix(_LOCAL)).resolve() for u in (uri, self.store.uri("")))
            if not (path.is_relative_to(root) and path.is_file()):
                raise FileNotFoundError(name)
        return self.store.open(key)

    def measurement(self) -> Measurement:
        """Reads its measurement.json."""
        with self.open(MEASUREMENT_FILE) as file:
            return decode(file.read(), MEASUREMENT_FILE)

    def tail(self, name: str, most_bytes: int) -> str:
        """Returns the end of a text file, from the start of a line where there is one."""
        with self.open(name) as file:
            start = file.seek(max(0, file.seek(0, 2) - most_bytes))
            text = file.read().decode(errors="replace")
        return (text.partition("\n")[2] or text) if start else text
