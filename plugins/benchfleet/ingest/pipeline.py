"""The one way into the warehouse: derive, validate, load, analyse.

Deriving works a stored trial's figures out again, so that a corrected formula reaches history. Each stage
imports its libraries when it runs, because Airflow imports this module to parse a DAG.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from json import JSONDecodeError
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from benchfleet.errors import BenchfleetError
from benchfleet.ingest.batch import Batch
from benchfleet.ingest.expectations import Expectations
from benchfleet.quality.peers import COLD_FIRST_TRIALS
from benchfleet.schema.corrections import corrections_after_deriving, traits_of
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.outcome import Outcome
from benchfleet.schema.raw_format import RECORD_FILE, DamagedFile, NewerFormat, decode_as, node_folder
from benchfleet.schema.record import Record
from benchfleet.settings import Settings
from benchfleet.store.raw import SealedRows, Store, trial_key
from benchfleet.trial.figures.derive import derive
from benchfleet.trial.figures.findings import FORMULA_FAILED, without_figures
from benchfleet.trial.figures.job_report import read_job_report
from benchfleet.trial.figures.nodes import NodeFigures, combine_nodes

if TYPE_CHECKING:
    from benchfleet.ingest.earlier_findings import EarlierFindings
    from benchfleet.store.warehouse.connection import Warehouse


log = logging.getLogger(__name__)
# An import, or the sample, can give a trial other names than those in its host's record.
_NAMES = ("trial_id", "campaign_id", "case_id", "source", "suite", "job", "host", "repetition")
_PLACES = ("files", "raw_uri", "airflow_path")


def derive_again(stored: Measurement, store: Store) -> Measurement:
    """Returns the trial as today's formulas derive it from its raw files in the store.

    It returns `stored` itself where those files are of format 1, or are cut, pruned or damaged. If a formula
    fails, the stored figures don't stand in: the trial has none, and the finding `formula_failed`.
    """
    stored.explain_nulls("Not measured.")  # An earlier version gave no reason for a metric that came later.
    if RECORD_FILE not in stored.files:
        return stored
    with TemporaryDirectory(prefix="benchfleet-") as scratch:
        try:
            derived = _derived(stored, store, Path(scratch))
        except FileNotFoundError:
            return stored
        # The last two come from the logs of old trials, which have no checksums.
        except (DamagedFile, NewerFormat, OSError, JSONDecodeError, UnicodeDecodeError) as error:
            log.warning(
                "The stored figures of %s stand, as a raw file can't be read: %s", stored.trial_id, error
            )
            return stored
        except BenchfleetError:
            raise
        except Exception as error:  # The files passed their checks, so the fault is in our reading of them.
            return without_figures(stored, error)
    kept = {name: getattr(stored, name) for name in (*_NAMES, *_PLACES)}
    return stored if derived is None else derived.model_copy(update=kept)


def _derived(stored: Measurement, store: Store, scratch: Path) -> Measurement | None:
    """Returns the measurement from every node's files, or None if a node couldn't keep all its events."""
    parts = []
    for rank in range(len(stored.node_results) or 1):
        files = _Copies(stored, store, scratch, node_folder(rank))
        record = decode_as(Record, files.path(RECORD_FILE).read_bytes(), RECORD_FILE)
        traits = traits_of(None, record.probe)
        record.described.corrections = corrections_after_deriving(record.described.corrections, traits)
        if (report := read_job_report(files.path, record)) is None:
            return None
        parts.append(NodeFigures(derive(record, files.rows, report), (record, files.rows), report))
    return combine_nodes(parts) if stored.node_results else parts[0].measured


class _Copies:
    """Local copies of one node's raw files. Each is fetched when a formula first reads it."""

    def __init__(self, stored: Measurement, store: Store, scratch: Path, prefix: str) -> None:
        names = (name for name in stored.files if name.startswith(prefix))
        self._sizes_bytes = {name.removeprefix(prefix): stored.files[name] for name in names}
        self._store, self._folder = store, scratch / prefix
        self._folder.mkdir(parents=True, exist_ok=True)
        self._key = f"{trial_key(stored.campaign_id, stored.trial_id)}/{prefix}"

    def path(self, name: str) -> Path:
        path = self._folder / name
        if name in self._sizes_bytes and not path.exists():
            self._store.download(f"{self._key}{name}", path)
            if (size_bytes := path.stat().st_size) != self._sizes_bytes[name]:
                raise DamagedFile(f"{name} has {size_bytes:,} bytes, and had {self._sizes_bytes[name]:,}")
        return path

    def rows(self, name: str, column: str, gpu_index: int | None = None) -> Iterator[tuple[Any, Any]]:
        if (spool := Path(name).with_suffix(".csv").name) in self._sizes_bytes:
            raise DamagedFile(f"{spool} was copied to the store, not collected or imported")
        try:
            yield from SealedRows(self.path(name).parent)(name, column, gpu_index)
        # PyArrow has errors of many kinds for bytes that make no sense.
        except (ValueError, TypeError, LookupError) as error:
            raise DamagedFile(f"{name} is damaged: {error}") from None


@dataclass
class Tally:
    """What a run of `Ingest` loaded: trials by verdict, and notices for the user."""

    verdicts: Counter[str] = field(default_factory=Counter)
    changed: int = 0
    """How many trials were new to the warehouse, or differed from its rows."""
    notices: list[str] = field(default_factory=list)


class Ingest:
    """The stages that take trials from the store into the warehouse.

    With `overrule`, this project's expectations also judge the trials of other projects.
    """

    def __init__(self, settings: Settings, overrule: bool = False) -> None:
        self._settings, self._overrule = settings, overrule
        self._expectations = Expectations(settings.include, lambda: self.store, overrule)

    @cached_property
    def store(self) -> Store:
        """The store. It is opened on first use, because `measure` validates without one."""
        return Store.of(self._settings)

    @cached_property
    def warehouse(self) -> "Warehouse":
        """The warehouse, opened on first use."""
        from benchfleet.results.migrate import open_warehouse

        return open_warehouse(self._settings)

    def run(self, batches: Iterable[Batch], suite: str | None = None, all_or_none: bool = False) -> Tally:
        """Runs every stage, holding one batch at a time, then analyses `suite` or else everything.

        `all_or_none` loads in one transaction, during which `batches` must not read the warehouse. If a
        formula failed, this raises at the end, when the other trials have been loaded.
        """
        from benchfleet.ingest.earlier_findings import EarlierFindings

        tally, faults = Tally(), list[str]()
        earlier = None if self._overrule else EarlierFindings(self.warehouse, self.store)

        def validated(group: Iterable[Batch], outcomes: list[Outcome]) -> Iterator[Measurement]:
            for batch in group:
                faults.extend(self.derive(batch))
                self.validate(batch, earlier)
                if batch.close:
                    outcomes.append(batch.close(batch.trials))
                for trial in batch.trials:
                    if trial.trial_id not in batch.only_peers:
                        if trial.trial_id not in batch.uncounted:
                            tally.verdicts[str(trial.verdict)] += 1
                        yield trial

        for group in [batches] if all_or_none else ([batch] for batch in batches):
            outcomes: list[Outcome] = []
            trials = validated(group, outcomes)
            # Other writers wait for the transaction, so where possible the slow stages come before it.
            tally.changed += self.load(trials if all_or_none else list(trials), outcomes)
        tally.notices += self._expectations.notices()
        # Even if no row changed: an earlier run may have been killed between its load and its analysis.
        self.analyse(suite=suite)
        if faults:
            raise BenchfleetError(
                f"{len(faults):,} trials were loaded as rejected and with no figures, such as {faults[0]}. "
                "Report this error, and run `benchfleet rebuild` with a version that corrects it"
            )
        return tally

    def earliest_peers(self, trials: list[Measurement]) -> list[Measurement]:
        """Returns the loaded trials of these trials' campaign that show whether a first trial was cold."""
        from benchfleet.store.warehouse.load import earliest_trial_ids

        given_ids, peers = {trial.trial_id for trial in trials}, []
        for trial_id in sorted(
            set(earliest_trial_ids(self.warehouse, trials, COLD_FIRST_TRIALS)) - given_ids
        ):
            # The campaign's end reports a file that can't be read.
            with suppress(FileNotFoundError, DamagedFile, NewerFormat):
                peers.append(self.store.read_measurement(trials[0].campaign_id, trial_id))
        return peers

    def derive(self, batch: Batch) -> list[str]:
        """Replaces each trial with what today's formulas make of its raw files in the store.

        Returns the id and the error of each trial that a formula failed on. Its findings have that too.
        """
        faults: list[str] = []
        for position, stored in enumerate(batch.trials):
            batch.trials[position] = trial = derive_again(stored, self.store)
            errors = [finding.evidence for finding in trial.findings if finding.code == FORMULA_FAILED]
            if errors and trial is not stored:
                faults.append(f"{trial.trial_id}. {errors[0]}")
        return faults

    def validate(self, batch: Batch, earlier: "EarlierFindings | None" = None) -> None:
        """Gives each trial of the batch its verdict."""
        self._expectations.judge(batch, earlier)

    def load(self, trials: Iterable[Measurement], outcomes: Iterable[Outcome] = ()) -> int:
        """Writes validated trials and campaigns' rows. Returns how many trials were new or changed."""
        from benchfleet.store.warehouse.load import load, load_outcome

        changed = load(self.warehouse, trials)
        for outcome in outcomes:
            load_outcome(self.warehouse, outcome)
        return changed

    def analyse(
        self, tell: Callable[[str], None] | None = None, suite: str | None = None, airflow_url: str = ""
    ) -> None:
        """Looks for changes and sick hosts, and passes each new alert to `tell`."""
        from benchfleet.results.analysis import analyse

        analyse(self.warehouse, self.store, tell, suite, airflow_url)
