"""Ending a campaign whose Airflow has stopped: its hosts are put back, and the finished trials are loaded."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial

from benchfleet.backends.base import Backend, HostUnavailable
from benchfleet.backends.collect import collect_all
from benchfleet.campaign import pools, settle
from benchfleet.ingest.batch import Batch
from benchfleet.ingest.pipeline import Ingest
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.outcome import HostProgress, Outcome
from benchfleet.settings import Settings
from benchfleet.store.raw import Store
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.fleet import Host

log = logging.getLogger(__name__)
_HOSTS_AT_ONCE = 32


def abandon(
    settings: Settings,
    campaign: Campaign,
    progress: Mapping[str, HostProgress],
    backend_of: Callable[[Settings, str, Host], Backend],
) -> None:
    store, prefix = Store.of(settings), f"{campaign.id}-"

    def stop(host: str) -> None:
        try:
            backend = backend_of(settings, host, campaign.hosts[host])
            ending = backend.restore(cancelling=prefix)
            collect_all(backend, store, (name for name in ending.uncollected if name.startswith(prefix)))
        except HostUnavailable as error:
            log.error("%s", error)
        else:
            for problem in ending.problems:
                log.error("%s: %s", host, problem)

    with ThreadPoolExecutor(_HOSTS_AT_ONCE) as threads:
        list(threads.map(stop, (host for host, entry in campaign.hosts.items() if not entry.drained)))
    pools.give_back(campaign, campaign.hosts, partial(backend_of, settings))
    with settle.between_trials(settings):
        measurements = settle.gather_all(store, campaign, progress, lambda _: None)

        def close(validated: Sequence[Measurement]) -> Outcome:
            return settle.closing_outcome(store, campaign, progress, validated, datetime.now(UTC))

        Ingest(settings).run([Batch.of_campaign(campaign.id, measurements, close)], campaign.suite.name)
