"""A campaign's raw files in the store: its records, its trials' measurements, and pruning old ones."""

import gzip
import hashlib
import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from pydantic import BaseModel

from benchfleet.errors import BadInput
from benchfleet.schema.measurement import FORMAT_VERSION, Finding, Measurement, MeasurementRef, Verdict
from benchfleet.schema.outcome import Outcome
from benchfleet.schema.raw_format import (
    MEASUREMENT_FILE,
    DamagedFile,
    NewerFormat,
    check_version,
    decode,
    from_summary,
)
from benchfleet.store.raw import Store, trial_key
from benchfleet.suite.campaign import Campaign, Trial

log = logging.getLogger(__name__)
BULKY_BYTES = 100_000
_PRUNED_FILE = "pruned"
_REBUILD = "Then run `benchfleet rebuild`."
_CAMPAIGN_ID = re.compile(r"(.+)-(\d{8}T\d{6})-[0-9a-f]{4}")


class Validated(BaseModel):
    """Where a batch of validated measurements is in the store. Validation hands it to loading by XCom."""

    key: str
    sha256: str
    outcomes: list[Outcome]


def write_campaign(store: Store, campaign: Campaign) -> None:
    """Stores a campaign's `campaign.json`, unless that is the same or a later run has resumed it."""
    with suppress(BadInput, DamagedFile):
        stored = read_campaign(store, campaign.id)
        if len(stored.runs) > len(campaign.runs) or stored.model_dump() == campaign.model_dump():
            return
    store.write(f"campaigns/{campaign.id}/campaign.json", campaign.model_dump_json(indent=1).encode())


def read_campaign(store: Store, campaign_id: str) -> Campaign:
    """Returns a stored campaign, or raises BadInput if there is none."""
    try:
        return Campaign.model_validate(_read_json(store, f"campaigns/{campaign_id}/campaign.json"))
    except FileNotFoundError:
        raise BadInput(f"the store has no campaign {campaign_id!r}; see the `campaigns` table") from None


def is_planned(store: Store, campaign_id: str) -> bool:
    """Returns whether a campaign's folder has its plan. Imported trials and hand-written DAGs leave none."""
    return "campaign.json" in store.children(f"campaigns/{campaign_id}")


def campaign_starts(store: Store) -> dict[str, tuple[str, datetime]]:
    """Returns each stored campaign's suite and start, as its id tells them, the newest first."""
    matches = filter(None, map(_CAMPAIGN_ID.fullmatch, store.children("campaigns")))
    starts = {match[0]: (match[1], datetime.fromisoformat(f"{match[2]}Z")) for match in matches}
    return dict(sorted(starts.items(), key=lambda item: item[1][1], reverse=True))


def find_campaign(store: Store, suite: str, name: str) -> Campaign:
    """Returns the campaign to resume. `name` is its id, the id of one of its Airflow runs, or `latest`."""
    if store.children(f"campaigns/{name}"):
        return read_campaign(store, name)
    for campaign_id in (key for key, (its_suite, _) in campaign_starts(store).items() if its_suite == suite):
        with suppress(BadInput, DamagedFile):
            campaign = read_campaign(store, campaign_id)
            if name == "latest" or name in (run.partition("/")[2] for run in campaign.runs):
                return campaign
    raise BadInput(
        f"resume: the store has no campaign {name!r}, and none with that run id; see the `campaigns` table"
    )


def write_outcome(store: Store, outcome: Outcome) -> None:
    """Stores a campaign's `outcome.json`."""
    content = {"format_version": FORMAT_VERSION} | outcome.model_dump(mode="json")
    store.write(f"campaigns/{outcome.campaign_id}/outcome.json", json.dumps(content, indent=1).encode())


def read_outcome(store: Store, campaign_id: str) -> Outcome:
    """Returns a campaign's stored outcome. Raises FileNotFoundError if it hasn't ended."""
    return Outcome.model_validate(_read_json(store, f"campaigns/{campaign_id}/outcome.json"))


def write_validated(store: Store, measurements: Sequence[Measurement], outcomes: list[Outcome]) -> Validated:
    """Stores validated measurements in one file, and returns its key and checksum."""
    content = gzip.compress("\n".join(m.model_dump_json() for m in measurements).encode(), mtime=0)
    sha256 = hashlib.sha256(content).hexdigest()
    store.write(key := f"campaigns/{outcomes[0].campaign_id}/validated-{sha256[:8]}.jsonl.gz", content)
    return Validated(key=key, sha256=sha256, outcomes=outcomes)


def read_validated(store: Store, validated: Validated) -> list[Measurement]:
    """Returns the measurements that `write_validated` stored, after checking their checksum."""
    content = store.read(validated.key)
    if hashlib.sha256(content).hexdigest() != validated.sha256:
        raise DamagedFile(f"{store.uri(validated.key)} is damaged; clear the validate task")
    return [Measurement.model_validate_json(line) for line in gzip.decompress(content).splitlines()]


def _read_json(store: Store, key: str) -> Any:
    try:
        content = json.loads(store.read(key))
        check_version(content["format_version"], store.uri(key))
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFile(f"{store.uri(key)} is damaged or cut short: {error}") from None
    return content


def gather_measurement(
    store: Store, trial: Trial, ref: MeasurementRef | None, why_not_run: str
) -> Measurement:
    """Returns a planned trial's measurement, whatever became of it.

    One that never ran gets a cancelled measurement, with `why_not_run` as its reason.
    """
    try:
        return _read_measurement(store, trial, ref) or _never_ran(store, trial, why_not_run)
    except (DamagedFile, NewerFormat) as error:
        return unreadable_measurement(trial, error, store)


def unreadable_measurement(trial: Trial, error: DamagedFile | NewerFormat, store: Store) -> Measurement:
    """Returns a rejected measurement with no figures, for a trial whose file can't be read."""
    measurement = trial.unmeasured("failed", None)
    measurement.status, measurement.raw_uri = None, store.uri(trial_key(trial.campaign.id, trial.id))
    measurement.findings.append(_raw_file_finding(error, "rejected"))
    measurement.explain_nulls("Its raw file can't be read.")
    return measurement


def _read_measurement(store: Store, trial: Trial, ref: MeasurementRef | None) -> Measurement | None:
    """Returns the stored measurement. If that isn't what the host wrote, XCom's summary stands in."""
    try:
        content = store.read(key := f"{trial_key(trial.campaign.id, trial.id)}/{MEASUREMENT_FILE}")
        stored = decode(content, store.uri(key))
        if ref is None or hashlib.sha256(content).hexdigest() == ref.sha256:
            return stored
        if ref.summary["status"] == "cancelled":  # A later run of the campaign has been here since.
            return stored
        # The store can still have the cancellation of a trial that was resumed since.
        if stored.status != "cancelled":
            raise DamagedFile(f"{ref.uri} is not the file that its host wrote: the checksum differs")
    except FileNotFoundError:
        if ref is None:
            return None
    except DamagedFile as error:
        if ref is None:
            raise
        return _with_finding(from_summary(ref), _raw_file_finding(error, "suspect"))
    assert ref is not None
    evidence = "The store doesn't have the trial's raw files, so its phases and epochs are missing."
    remedy = f"The host sends them with its next trial, or on `benchfleet restore`. {_REBUILD}"
    pending = Finding(code="raw_files_pending", verdict="trusted", evidence=evidence, remedy=remedy)
    return _with_finding(from_summary(ref), pending)


def _never_ran(store: Store, trial: Trial, why: str) -> Measurement:
    measurement = trial.unmeasured("cancelled", why)
    measurement.explain_nulls("The trial never ran.")
    store.write_measurement(measurement)
    return measurement


def _raw_file_finding(error: DamagedFile | NewerFormat, verdict: Verdict) -> Finding:
    if isinstance(error, NewerFormat):
        return Finding(
            code="raw_file_newer", verdict=verdict, evidence=str(error), remedy=f"Upgrade. {_REBUILD}"
        )
    remedy = f"Restore the file from a back-up. {_REBUILD}"
    return Finding(code="raw_file_damaged", verdict=verdict, evidence=str(error), remedy=remedy)


def _with_finding(measurement: Measurement, finding: Finding) -> Measurement:
    measurement.findings.append(finding)
    return measurement


def prune(store: Store, keep_days: float, now: datetime) -> None:
    """Deletes the bulky files of campaigns that ended over `keep_days` ago.

    Measurements are never deleted, so a rebuild still has the host's figures.
    """
    for campaign_id in store.children("campaigns"):
        if _PRUNED_FILE in store.children(f"campaigns/{campaign_id}"):
            continue
        with suppress(FileNotFoundError, DamagedFile, NewerFormat):
            finished_at = read_outcome(store, campaign_id).finished_at
            if finished_at and now - finished_at > timedelta(days=keep_days):
                _prune_campaign(store, campaign_id)


def _prune_campaign(store: Store, campaign_id: str) -> None:
    deleted = []
    for trial_id in store.children(f"campaigns/{campaign_id}/trials"):
        with suppress(FileNotFoundError, DamagedFile, NewerFormat):
            files = store.read_measurement(campaign_id, trial_id).files
            for name in (name for name, size_bytes in files.items() if size_bytes > BULKY_BYTES):
                with suppress(FileNotFoundError):
                    store.delete(key := f"{trial_key(campaign_id, trial_id)}/{name}")
                    deleted.append(key)
    store.write(f"campaigns/{campaign_id}/{_PRUNED_FILE}", "\n".join(deleted).encode())
    log.info("Deleted %d bulky files of %s", len(deleted), campaign_id)
