"""One measurement for every planned trial, whatever became of it."""

import hashlib

from benchfleet.schema.finding import Finding, Verdict
from benchfleet.schema.measurement import Measurement, MeasurementRef
from benchfleet.schema.raw_format import MEASUREMENT_FILE, DamagedFile, NewerFormat, decode, from_summary
from benchfleet.store.raw import Store, trial_key
from benchfleet.suite.campaign import Trial

_REBUILD = "Then run `benchfleet rebuild`."


def gather_measurement(
    store: Store, trial: Trial, ref: MeasurementRef | None, why_not_run: str
) -> Measurement:
    try:
        return _read_measurement(store, trial, ref) or _never_ran(store, trial, why_not_run)
    except (DamagedFile, NewerFormat) as error:
        return unreadable_measurement(trial, error, store)


def unreadable_measurement(trial: Trial, error: DamagedFile | NewerFormat, store: Store) -> Measurement:
    """The file stays as it is, and none of its numbers is believed."""
    measurement = trial.unmeasured("failed", None)
    measurement.status, measurement.raw_uri = None, store.uri(trial_key(trial.campaign.id, trial.id))
    measurement.findings.append(_raw_file_finding(error, "rejected"))
    measurement.explain_nulls("Its raw file can't be read.")
    return measurement


def _read_measurement(store: Store, trial: Trial, ref: MeasurementRef | None) -> Measurement | None:
    """Where the store lacks the file that the host wrote, the summary in XCom stands in for it."""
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
        return _with(from_summary(ref), _raw_file_finding(error, "suspect"))
    assert ref is not None
    evidence = "The store doesn't have the trial's raw files, so its phases and epochs are missing."
    remedy = f"The host sends them with its next trial, or on `benchfleet restore`. {_REBUILD}"
    pending = Finding(code="raw_files_pending", verdict="trusted", evidence=evidence, remedy=remedy)
    return _with(from_summary(ref), pending)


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


def _with(measurement: Measurement, finding: Finding) -> Measurement:
    measurement.findings.append(finding)
    return measurement
