"""Trials that benchfleet measured outside a campaign. They join the store as a campaign's own trials do."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC
from pathlib import Path
from tempfile import TemporaryDirectory

from benchfleet.importers.base import ImportOptions, Messages
from benchfleet.importers.measurement_folder import ORIGINAL_FILE, MeasurementFolder, folders_under
from benchfleet.ingest.batch import Batch, stored_trials
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.raw_format import RECORD_FILE, DamagedFile
from benchfleet.store.raw import Store, trial_key
from benchfleet.suite.base import digest
from benchfleet.suite.case import case_id

_UNNAMED_SUITE = "measure"
"""What `benchfleet measure` calls its suite. Its job is named after the program, and its host is `local`."""


def batches(path: Path, options: ImportOptions, messages: Messages, store: Store) -> Iterator[Batch]:
    """Each campaign that gained or lost a trial, whole, so that a trial is judged among all its peers."""
    keeper = _Keeper(store, options, messages)
    for folder in folders_under(path):
        with messages.reading(folder), MeasurementFolder.read(folder).as_one_trial() as whole:
            keeper.keep(whole)
    for (suite, job), commands in keeper.commands.items():
        if len(commands) > 1:
            messages.notice(
                f"{len(commands)} different commands were imported as the job {suite}/{job}; "
                "if they do different work, import each with a --job of its own"
            )
    for campaign_id, trial_ids in sorted(keeper.trial_ids.items()):
        trials, errors = stored_trials(store, campaign_id)
        for error in errors.values():
            messages.notice(str(error))
        batch = Batch.of_campaign(campaign_id, trials, just_measured=False)
        yield replace(batch, uncounted={trial.trial_id for trial in trials} - trial_ids)


class _Keeper:
    """Puts folders into the store under their new names."""

    def __init__(self, store: Store, options: ImportOptions, messages: Messages) -> None:
        self._store, self._options, self._messages = store, options, messages
        self._campaign_ids = set(store.children("campaigns"))
        self.trial_ids: dict[str, set[str]] = defaultdict(set)
        """By campaign."""
        self.commands: dict[tuple[str | None, str], set[str]] = defaultdict(set)

    def keep(self, folder: MeasurementFolder) -> None:
        trial = folder.trial.model_copy()
        for name in (trial.trial_id, trial.campaign_id):
            if not re.fullmatch(r"\w[\w.-]*", name):
                raise ValueError(f"the id {name!r} can't name a folder of the store")
        # Each run of `measure` is a campaign of its own. Left so, runs in a row would pass for many nights.
        day = trial.started_at.astimezone(UTC).date() if trial.started_at else None
        ending = f"-measured-{day}" if trial.suite == _UNNAMED_SUITE and day else None
        copies = self._copies(trial, ending)
        if any(_is_another_run(copy, trial) for copy in copies):  # As when one spec is run twice.
            trial.trial_id += f"-{digest([trial.hostname, trial.started_at], 8)}"
            copies = self._copies(trial, ending)
        earlier = next((copy for copy in copies if not _is_stand_in(copy, trial)), None)
        if earlier and ORIGINAL_FILE not in earlier.files:
            self._messages.notice(f"trials that the store has from {earlier.campaign_id} keep their names")
            self.trial_ids[earlier.campaign_id].add(earlier.trial_id)
            return
        self._name(trial, earlier or trial)
        if ending:
            trial.campaign_id, trial.repetition = f"{trial.suite}{ending}", None
            self.commands[trial.suite, trial.job].add(str(trial.environment.get("command")))
        self._write(folder, trial, earlier)
        self.trial_ids[trial.campaign_id].add(trial.trial_id)
        for copy in (copy for copy in copies if copy.campaign_id != trial.campaign_id):
            self._store.delete_folder(trial_key(copy.campaign_id, copy.trial_id))
            self.trial_ids[copy.campaign_id].discard(copy.trial_id)

    def _copies(self, trial: Measurement, ending: str | None) -> list[Measurement]:
        """What the store has under this id. An earlier import may have given it another suite."""
        campaign_ids = [name for name in self._campaign_ids if ending and name.endswith(ending)]
        copies = []
        for campaign_id in sorted({*campaign_ids, trial.campaign_id}):
            with suppress(FileNotFoundError, DamagedFile):  # The import replaces a damaged copy.
                copies.append(self._store.read_measurement(campaign_id, trial.trial_id))
        return copies

    def _name(self, trial: Measurement, so_far: Measurement) -> None:
        options = self._options
        trial.host = options.host or so_far.host
        suite, job = options.suite or so_far.suite, options.job or so_far.job
        if (suite, job) != (trial.suite, trial.job):
            trial.suite, trial.job = suite, job
            trial.case_id = case_id(suite, job, json.loads(trial.parameters))
        if suite == _UNNAMED_SUITE:
            self._messages.notice(
                f"runs of `measure` were imported as the job {suite}/{job} on the host {trial.host}; "
                "to name them, import them again with --suite, --job and --host"
            )

    def _write(self, folder: MeasurementFolder, trial: Measurement, earlier: Measurement | None) -> None:
        key = trial_key(trial.campaign_id, trial.trial_id)
        with TemporaryDirectory(prefix="benchfleet-") as scratch:
            files = folder.raw_files(Path(scratch))
            trial.files = {name: path.stat().st_size for name, path in files.items()}
            altered = folder.altered_files()
            if earlier and (altered or trial.files.items() <= earlier.files.items()):
                # The store's files are as good, or better.
                trial.files, trial.raw_uri = earlier.files, earlier.raw_uri
                has_moved = earlier.campaign_id != trial.campaign_id
                files = self._downloaded(earlier, Path(scratch)) if has_moved else {}
            elif altered:
                trial.files.pop(RECORD_FILE, None)  # Without it, a trial is never derived again.
                self._messages.notice(f"{folder.path}: {altered[0]} is cut or gone; the host's figures stand")
            for name, path in files.items():
                self._store.upload(path, f"{key}/{name}")
        if trial != earlier:  # Last, so that its presence vouches for the other files.
            self._store.write_measurement(trial)
        self._campaign_ids.add(trial.campaign_id)

    def _downloaded(self, stored: Measurement, scratch: Path) -> dict[str, Path]:
        copies = {name: scratch / str(number) for number, name in enumerate(stored.files)}
        for name, path in copies.items():
            with suppress(FileNotFoundError):
                self._store.download(f"{trial_key(stored.campaign_id, stored.trial_id)}/{name}", path)
        return {name: path for name, path in copies.items() if path.exists()}


def _is_stand_in(stored: Measurement, trial: Measurement) -> bool:
    """What a campaign stores for a trial whose folder never reached it."""
    return stored.status == "cancelled" and stored.started_at is None and trial.started_at is not None


def _is_another_run(stored: Measurement, trial: Measurement) -> bool:
    is_same = (stored.hostname, stored.started_at) == (trial.hostname, trial.started_at)
    return not (is_same or _is_stand_in(stored, trial))
