"""One measurement for every planned trial, whatever became of it."""

from benchfleet.artifacts.raw_format import DamagedFile, NewerFormat, from_summary
from benchfleet.artifacts.store import Store, trial_key
from benchfleet.model.campaign import Trial
from benchfleet.model.finding import Finding
from benchfleet.model.measurement import Measurement, MeasurementRef


def gather(store: Store, trial: Trial, ref: MeasurementRef | None, why_not_run: str) -> Measurement:
    try:
        return store.read_measurement(trial.campaign.id, trial.id, ref.sha256 if ref else None)
    except (DamagedFile, NewerFormat) as error:
        stand_in = _stored_stand_in(store, trial) if ref and isinstance(error, DamagedFile) else None
        if stand_in is None:
            return unreadable(trial.unmeasured("failed", None), error, store)
    except FileNotFoundError:
        if ref is None:
            measurement = trial.unmeasured("cancelled", why_not_run)
            measurement.explain_nulls("The trial never ran.")
            store.write_measurement(measurement)
            return measurement
    assert ref is not None
    try:
        measurement = from_summary(ref)
    except NewerFormat as error:
        return unreadable(trial.unmeasured("failed", None), error, store)
    evidence = "The store doesn't have the trial's raw files, so its phases and epochs are missing."
    remedy = (
        "The host sends them with its next trial, or on `benchfleet restore`. Then run `benchfleet rebuild`."
    )
    measurement.findings.append(
        Finding(code="raw_files_pending", verdict="trusted", evidence=evidence, remedy=remedy)
    )
    return measurement


def unreadable(trial: Measurement, error: DamagedFile | NewerFormat, store: Store) -> Measurement:
    """The file stays as it is, and none of its numbers is believed."""
    code = "raw_file_newer" if isinstance(error, NewerFormat) else "raw_file_damaged"
    remedy = "Upgrade benchfleet, or restore the file from a back-up. Then run `benchfleet rebuild`."
    trial.status, trial.raw_uri = None, store.uri(trial_key(trial.campaign_id, trial.trial_id))
    trial.findings.append(Finding(code=code, verdict="rejected", evidence=str(error), remedy=remedy))
    trial.explain_nulls("Its raw file can't be read.")
    return trial


def _stored_stand_in(store: Store, trial: Trial) -> Measurement | None:
    """A sound record that the trial didn't run, from before the campaign was resumed."""
    try:
        stored = store.read_measurement(trial.campaign.id, trial.id)
    except (DamagedFile, NewerFormat):
        return None
    return stored if stored.status == "cancelled" else None
