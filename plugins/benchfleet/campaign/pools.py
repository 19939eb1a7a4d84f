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

log = logging.getLogger(__name__)
_HOSTS_AT_ONCE = 32
_Backends = Callable[[str, Host], Backend]


def with_nodes(campaign: Campaign, backends: _Backends) -> Campaign:
    """Returns an `each_node` campaign with its pools' nodes. A resumed one keeps those it began with."""
    if not campaign.suite.each_node or campaign.resumption:
        return campaign
    nodes = {}
    for name in _pools_in_use(campaign, campaign.hosts):
        if isinstance(pool := backends(name, campaign.hosts[name]), Pool):
            nodes[name] = pool.scheduler.nodes()
            if not nodes[name]:
                raise BenchfleetError(f"each_node: {name} has no node in service that its entry allows.")
    return campaign.on_nodes(nodes)


def give_back(campaign: Campaign, hosts: Iterable[str], backends: _Backends, lane: str | None = None) -> None:
    """Frees the allocations that the campaign, or only one `lane` of it, holds on these hosts."""
    for name in _pools_in_use(campaign, hosts):
        try:
            if isinstance(pool := backends(name, campaign.hosts[name]), Pool):
                pool.allocations.give_back(campaign.id, lane)
        except HostUnavailable as error:
            log.warning("The nodes of %s will free themselves after release_after_s. %s", name, error)


def refuse_after_unavailable(trial: Trial, store: Store) -> None:
    """Raises if the lane's previous trial gave up on its pool, since this one would wait as long."""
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
    """Yields a finding for each interruption of an earlier run, for the trial that takes its place."""
    for finding in earlier.findings:
        if finding.code in INTERRUPTIONS:
            evidence = f"An earlier run of this trial ended as {finding.code}. {finding.evidence}"
            yield Finding(code="run_again", verdict="trusted", evidence=evidence, remedy="None is needed.")


def abandon(
    settings: Settings,
    campaign: Campaign,
    progress: Mapping[str, HostProgress],
    backend_of: Callable[[Settings, str, Host], Backend],
) -> None:
    """Ends a campaign whose Airflow has stopped: puts its hosts back, and loads its finished trials."""
    store, prefix = Store.of(settings), f"{campaign.id}-"

    def stop(host: str) -> None:
        try:
            backend = backend_of(settings, host, campaign.hosts[host])
            result = backend.restore(cancelling=prefix)
            collect_all(backend, store, (name for name in result.uncollected if name.startswith(prefix)))
        except HostUnavailable as error:
            log.error("%s", error)
        else:
            for problem in result.problems:
                log.error("%s: %s", host, problem)

    with ThreadPoolExecutor(_HOSTS_AT_ONCE) as threads:
        list(threads.map(stop, (host for host, entry in campaign.hosts.items() if not entry.drained)))
    give_back(campaign, campaign.hosts, partial(backend_of, settings))
    with finish.between_trials(settings):
        measurements = finish.gather_all(store, campaign, progress, lambda _: None)

        def close(validated: Sequence[Measurement]) -> Outcome:
            return finish.closing_outcome(store, campaign, progress, validated, datetime.now(UTC))

        Ingest(settings).run([Batch.of_campaign(campaign.id, measurements, close)], campaign.suite.name)


def _pools_in_use(campaign: Campaign, hosts: Iterable[str]) -> Iterator[str]:
    return (name for name in hosts if campaign.hosts[name].is_pool and not campaign.hosts[name].drained)
