"""The batches of trials that every source hands to `Ingest`."""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from benchfleet.schema.measurement import Measurement
from benchfleet.schema.outcome import Outcome
from benchfleet.schema.raw_format import DamagedFile, NewerFormat
from benchfleet.store.raw import Store

Closing = Callable[[Sequence[Measurement]], Outcome]


@dataclass(frozen=True)
class Batch:
    """Trials that are validated together. A case's trials on a host in one campaign belong in one batch."""

    trials: list[Measurement]
    expectations_key: str | None = None
    """Where the store records whose expectations judge these trials. None if they are not in the store."""
    close: Closing | None = None
    """Makes the campaign's row from the validated trials."""
    just_measured: bool = False
    """These can't be read again at will, so a broken expectation rejects them and doesn't stop the load."""
    only_peers: Container[str] = ()
    """The ids of trials that the others are compared with, but that are not loaded."""
    uncounted: Container[str] = ()
    """The ids of trials that are loaded again only because their peers have changed."""

    @classmethod
    def of_campaign(
        cls,
        campaign_id: str,
        trials: list[Measurement],
        close: Closing | None = None,
        just_measured: bool = True,
    ) -> Self:
        """Returns a batch of one campaign's trials."""
        return cls(trials, f"campaigns/{campaign_id}/expectations.json", close, just_measured)


def stored_trials(
    store: Store, campaign_id: str
) -> tuple[list[Measurement], dict[str, DamagedFile | NewerFormat]]:
    """Returns a campaign's trials that can be read from the store, and the others' errors by trial id."""
    trials: list[Measurement] = []
    errors: dict[str, DamagedFile | NewerFormat] = {}
    for trial_id in store.children(f"campaigns/{campaign_id}/trials"):
        try:
            with suppress(FileNotFoundError):  # Its host is still sending it.
                trials.append(store.read_measurement(campaign_id, trial_id))
        except (DamagedFile, NewerFormat) as error:
            errors[trial_id] = error
    return trials, errors
