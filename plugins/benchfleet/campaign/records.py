"""A campaign's own raw files."""

import gzip
import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from benchfleet.errors import BadInput
from benchfleet.schema.measurement import FORMAT_VERSION, Measurement
from benchfleet.schema.outcome import Outcome
from benchfleet.schema.raw_format import DamagedFile, check_version
from benchfleet.store.raw import Store
from benchfleet.suite.campaign import Campaign

_ID = re.compile(r"(.+)-(\d{8}T\d{6})-[0-9a-f]{4}")


class Validated(BaseModel):
    """What validation hands to loading by XCom."""

    key: str
    sha256: str
    outcomes: list[Outcome]


def write_campaign(store: Store, campaign: Campaign) -> None:
    store.write(f"campaigns/{campaign.id}/campaign.json", campaign.model_dump_json(indent=1).encode())


def read_campaign(store: Store, campaign_id: str) -> Campaign:
    try:
        return Campaign.model_validate(_read_json(store, f"campaigns/{campaign_id}/campaign.json"))
    except FileNotFoundError:
        raise BadInput(f"the store has no campaign {campaign_id!r}; see the `campaigns` table") from None


def campaign_starts(store: Store) -> dict[str, tuple[str, datetime]]:
    """Each campaign's suite and start, as its id tells them, the newest first. Running ones are there too."""
    matches = filter(None, map(_ID.fullmatch, store.children("campaigns")))
    found = {it[0]: (it[1], datetime.fromisoformat(f"{it[2]}Z")) for it in matches}
    return dict(sorted(found.items(), key=lambda item: item[1][1], reverse=True))


def find_campaign(store: Store, suite: str, name: str) -> Campaign:
    """To resume. `name` is its id, the id of one of its runs in Airflow, or `latest`."""
    if store.children(f"campaigns/{name}"):
        return read_campaign(store, name)
    for campaign_id in (key for key, (of, _) in campaign_starts(store).items() if of == suite):
        with suppress(BadInput, DamagedFile):
            campaign = read_campaign(store, campaign_id)
            if name == "latest" or name in (run.partition("/")[2] for run in campaign.runs):
                return campaign
    raise BadInput(
        f"resume: the store has no campaign {name!r}, and none with that run id; see the `campaigns` table"
    )


def write_outcome(store: Store, outcome: Outcome) -> None:
    content = {"format_version": FORMAT_VERSION} | outcome.model_dump(mode="json")
    store.write(f"campaigns/{outcome.campaign_id}/outcome.json", json.dumps(content, indent=1).encode())


def read_outcome(store: Store, campaign_id: str) -> Outcome:
    return Outcome.model_validate(_read_json(store, f"campaigns/{campaign_id}/outcome.json"))


def write_validated(store: Store, measurements: Sequence[Measurement], outcomes: list[Outcome]) -> Validated:
    content = gzip.compress("\n".join(m.model_dump_json() for m in measurements).encode(), mtime=0)
    sha256 = hashlib.sha256(content).hexdigest()
    store.write(key := f"campaigns/{outcomes[0].campaign_id}/validated-{sha256[:8]}.jsonl.gz", content)
    return Validated(key=key, sha256=sha256, outcomes=outcomes)


def read_validated(store: Store, validated: Validated) -> list[Measurement]:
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
