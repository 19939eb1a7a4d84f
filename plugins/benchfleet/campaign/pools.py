"""What a campaign does to its hosts and pools besides running trials: listing nodes and giving them back."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from benchfleet.backends.base import HOST_UNAVAILABLE, INTERRUPTIONS, Backend, HostUnavailable
from benchfleet.backends.driver import collect_all
from benchfleet.backends.pool.backend import Pool
from benchfleet.campaign import finish
from benchfleet.errors import BenchfleetError
from benchfleet.ingest.batch import Batch
from benchfleet.ingest.pipeline import Ingest
from benchfleet.schema.measurement import Finding, Measurement
from benchfleet.schema.outcome import HostProgress, Outcome
from benchfleet.settings import Settings
from benchfleet.store.raw import Store
from benchfleet.suite.campaign import Campaign, Trial
from benchfleet.suite.fleet import Host

# MERGED pools:
# What a campaign does for its pools, besides running trials on them.

log = logging.getLogger(__name__)
Backends = Callable[[str, Host], Backend]


def with_nodes(campaign: Campaign, backends: Backends) -> Campaign:
    """For `each_node`. A resumed campaign keeps the nodes that it began with."""
    if not campaign.suite.each_node or campaign.resumption:
        return campaign
    nodes = {}
    for name in _lent(campaign, campaign.hosts):
        if isinstance(pool := backends(name, campaign.hosts[name]), Pool):
            nodes[name] = pool.scheduler.nodes()
            if not nodes[name]:
                raise BenchfleetError(f"each_node: {name} has no node in service that its entry allows.")
    return campaign.on_nodes(nodes)


def give_back(campaign: Campaign, hosts: Iterable[str], backends: Backends, lane: str | None = None) -> None:
    for name in _lent(campaign, hosts):
        try:
            if isinstance(pool := backends(name, campaign.hosts[name]), Pool):
                pool.allocations.give_back(campaign.id, lane)
        except HostUnavailable as error:
            log.warning("The nodes of %s will free themselves after release_after_s. %s", name, error)


def refuse_after_unavailable(trial: Trial, store: Store) -> None:
    """This trial was queued before the last one gave up, and would wait as long in the same queue."""
    if (
        trial.position == 0
        or trial.campaign.experiment  # Its positions are not in the order in which they run.
        or (last := trial.campaign.trial(trial.lane, trial.position - 1)).node != trial.node
    ):
        return
    findings = []
    with suppress(FileNotFoundError, BenchfleetError):
        findings = store.read_measurement(trial.campaign.id, last.id).findings
    if finding := next((finding for finding in findings if finding.code == HOST_UNAVAILABLE), None):
        raise HostUnavailable(finding.evidence)


def earlier_interruptions(earlier: Measurement) -> Iterator[Finding]:
    """For the trial that takes its place."""
    for finding in earlier.findings:
        if finding.code in INTERRUPTIONS:
            evidence = f"An earlier run of this trial ended as {finding.code}. {finding.evidence}"
            yield Finding(code="run_again", verdict="trusted", evidence=evidence, remedy="None is needed.")


def _lent(campaign: Campaign, hosts: Iterable[str]) -> Iterator[str]:
    for name in hosts:
        if ((entry := campaign.hosts[name]).slurm or entry.kubernetes) and not entry.drained:
            yield name


# MERGED abandon:
# Ending a campaign whose Airflow has stopped: its hosts are put back, and the finished trials are loaded.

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
    give_back(campaign, campaign.hosts, partial(backend_of, settings))
    with finish.between_trials(settings):
        measurements = finish.gather_all(store, campaign, progress, lambda _: None)

        def close(validated: Sequence[Measurement]) -> Outcome:
            return finish.closing_outcome(store, campaign, progress, validated, datetime.now(UTC))

        Ingest(settings).run([Batch.of_campaign(campaign.id, measurements, close)], campaign.suite.name)
