"""`benchfleet up`, `benchfleet doctor` and `benchfleet restore`."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

from benchfleet.cli.terminal import Format, FormatOption, print_rows, printable, say
from benchfleet.errors import BadInput, BenchfleetError, suggest
from benchfleet.settings import Settings

if TYPE_CHECKING:
    from benchfleet.backends.base import Backend
    from benchfleet.suite.fleet import Fleet
    from benchfleet.trial.host.diagnosis import Check


HostOption = Annotated[
    str | None,
    typer.Option("--host", metavar="NAME", help="Works on this SSH host or pool, in place of this machine."),
]


def up(
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port on loopback. 0 takes a free one.")
    ] = 8080,
    users: Annotated[
        list[str] | None,
        typer.Option(
            "--user",
            metavar="NAME:ROLE",
            help="A user besides admin: a viewer, user, op or admin. Repeatable.",
        ),
    ] = None,
) -> None:
    """Start the embedded Airflow with its UI. Scheduled suites run for as long as it does."""
    from benchfleet.airflow.embedded import ROLES
    from benchfleet.cli.running import serve

    roles: dict[str, str] = {}
    for user in users or ():
        name, _, role = user.partition(":")
        if not re.fullmatch(r"[\w.@-]+", name, re.ASCII):
            raise BadInput(f"--user {user}: write it as NAME:ROLE, with letters, digits and .@_- in the name")
        if role not in ROLES:
            raise BadInput(f"--user {user}: unknown role {role!r}; {suggest(role, ROLES)}")
        if name == "admin" or name in roles:
            raise BadInput(f"--user {user}: there is already a user {name}")
        roles[name] = role
    serve(Settings.from_env(), port, roles)


def doctor(host: HostOption = None, format: FormatOption = Format.TABLE) -> None:
    """Say what a host can measure and tune, what would stall the fleet, and how to fix each gap.

    It changes no setting, and contacts only what you configured.
    `off` marks what the host lacks or doesn't allow.
    """
    from benchfleet.backends.base import HostUnavailable
    from benchfleet.suite.files import read_fleet
    from benchfleet.trial.host.diagnosis import Check

    settings = Settings.from_env()
    fleet = read_fleet(settings.include)
    with redirect_stdout(sys.stderr):  # Airflow logs to standard output.
        services = [] if host else list(_check_services(settings, fleet))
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
    restored = backend.restore("" if cancel else None)
    problems = list(restored.problems)
    if uncollected := collect_all(backend, Store.of(settings), restored.uncollected):
        problems.append(f"The raw files of {len(uncollected)} trials are still on the host.")
    if cancel and isinstance(backend, Pool):
        backend.allocations.give_back()
    if collected := len(restored.uncollected) - len(uncollected):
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


def _check_services(settings: Settings, fleet: "Fleet") -> Iterator["Check"]:
    """Yields whether each service that the user configured answers."""
    from benchfleet.airflow import diagnosis
    from benchfleet.airflow.client import AirflowApi
    from benchfleet.airflow.embedded import EmbeddedAirflow
    from benchfleet.results.migrate import open_warehouse
    from benchfleet.store.raw import Store
    from benchfleet.store.warehouse.connection import Warehouse
    from benchfleet.trial.host.diagnosis import Check

    def guarded(service: str, checks: Callable[[], Iterable[Check]]) -> Iterator[Check]:
        try:
            yield from checks()
        except Exception as error:  # One service that is down must not hide the state of the others.
            yield Check(service, False, str(error))

    def check_warehouse() -> Iterator[Check]:
        if Warehouse.of(settings).is_shared:  # Opening a SQLite file would create it.
            name = open_warehouse(settings).name
            yield Check("warehouse", True, f"{name} answers, and its schema is current.")

    def check_store() -> Iterator[Check]:
        store = Store.of(settings)
        yield Check("store", True, f"{store.uri('')} has {len(store.children('campaigns')):,} campaigns.")

    if settings.warehouse_url:
        yield from guarded("warehouse", check_warehouse)
    if settings.store_url:
        yield from guarded("store", check_store)
    if api := AirflowApi.configured() or EmbeddedAirflow.running_in(settings.home / "airflow"):
        yield from guarded("Airflow", lambda: diagnosis.diagnose_api(api, fleet))
    if diagnosis.is_configured_here():
        yield from guarded("executor", lambda: diagnosis.diagnose_executor(fleet))
