"""`benchfleet doctor` and `benchfleet restore`."""

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

from benchfleet.cli.terminal import Format, FormatOption, print_rows, printable, say
from benchfleet.errors import BadInput, BenchfleetError, suggest
from benchfleet.settings import Settings

if TYPE_CHECKING:
    from benchfleet.backends.base import Backend
    from benchfleet.suite.fleet import Fleet


HostOption = Annotated[
    str | None,
    typer.Option("--host", metavar="NAME", help="An SSH host or a pool, instead of this machine."),
]


def doctor(host: HostOption = None, format: FormatOption = Format.TABLE) -> None:
    """Say what a host can measure and tune, what would stall the fleet, and how to fix each gap.

    It changes no setting, and contacts only what you configured.
    `off` marks what the host lacks or doesn't allow.
    """
    from benchfleet.backends.base import HostUnavailable
    from benchfleet.cli.service_checks import check_services
    from benchfleet.suite.files import read_fleet
    from benchfleet.trial.host.diagnosis import Check

    settings = Settings.from_env()
    fleet = read_fleet(settings.include)
    with redirect_stdout(sys.stderr):  # Airflow logs to standard output.
        services = [] if host else list(check_services(settings, fleet))
        try:
            checks = _backend(settings, fleet, host).diagnose()
            services += [Check("connection", True, f"{host} answers.")] if host else []
        except HostUnavailable as error:
            checks, services = [], [Check("connection", False, str(error))]
    checks += services
    if format is Format.TABLE:
        width = max(len(check.name) for check in checks)
        for check in checks:
            mark, advice = ("off", "To turn it on") if check.is_optional else ("NO", "Fix")
            print(printable(f"{'ok' if check.ok else mark:3}  {check.name:{width}}  {check.detail}"))
            if check.fix and check.fix not in check.detail:
                print(printable(f"     {'':{width}}  {advice}: {check.fix}"))
    else:
        print_rows(
            ["check", "ok", "detail", "fix"], ([c.name, c.ok, c.detail, c.fix] for c in checks), format
        )
    if not all(check.ok for check in services):
        raise typer.Exit(1)


def restore(
    host: HostOption = None,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Stop a running trial instead of waiting for it.")
    ] = False,
) -> None:
    """End a dead trial's processes, put a host's settings back and collect its raw files."""
    from benchfleet.backends.driver import collect_all
    from benchfleet.backends.pool.backend import Pool
    from benchfleet.store.raw import Store
    from benchfleet.suite.files import read_fleet
    from benchfleet.suite.fleet import Fleet

    settings = Settings.from_env()
    # A mistake in fleet.yaml must not keep this machine's settings from being put back.
    backend = _backend(settings, read_fleet(settings.include) if host else Fleet(), host)
    if not cancel:
        say("If a trial has the host, this waits until it has ended.")
    ending = backend.restore("" if cancel else None)
    problems = list(ending.problems)
    if left := collect_all(backend, Store.of(settings), ending.uncollected):
        problems.append(f"The raw files of {len(left)} trials are still on the host.")
    if cancel and isinstance(backend, Pool):
        backend.allocations.give_back()
    if collected := len(ending.uncollected) - len(left):
        say(f"Collected {collected} trials. If their campaign has ended, `benchfleet rebuild` loads them.")
    if problems:
        raise BenchfleetError(" ".join(problems))
    say("The host is as it was.")


def _backend(settings: Settings, fleet: "Fleet", name: str | None) -> "Backend":
    from benchfleet.airflow.connections import backend_of
    from benchfleet.backends.worker import WorkerBackend
    from benchfleet.suite.fleet import LOCAL, Host

    hosts, here = fleet.all_hosts(), settings.host_name or LOCAL
    if name in (None, here):
        return WorkerBackend(settings, here, hosts.get(here, Host()))
    if name not in hosts:
        raise BadInput(f"--host: fleet.yaml has no host {name!r}; {suggest(str(name), hosts)}")
    if not hosts[name].is_remote:
        raise BadInput(f"--host: {name} has no `ssh` in fleet.yaml; run this on that machine, without --host")
    return backend_of(settings, str(name), hosts[name])
