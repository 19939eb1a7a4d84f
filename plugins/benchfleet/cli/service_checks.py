"""Whether the services that the user configured answer."""

from collections.abc import Callable, Iterable, Iterator

from benchfleet.airflow import diagnosis
from benchfleet.airflow.client import AirflowApi
from benchfleet.airflow.embedded import EmbeddedAirflow
from benchfleet.settings import Settings
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.migrate import open_warehouse
from benchfleet.suite.fleet import Fleet
from benchfleet.trial.host.diagnosis import Check


def check_services(settings: Settings, fleet: Fleet) -> Iterator[Check]:
    if settings.warehouse_url:
        yield from _asking("warehouse", lambda: _warehouse(settings))
    if settings.store_url:
        yield from _asking("store", lambda: _store(settings))
    if api := AirflowApi.configured() or EmbeddedAirflow.running_in(settings.home / "airflow"):
        yield from _asking("Airflow", lambda: diagnosis.diagnose_api(api, fleet))
    if diagnosis.is_configured_here():
        yield from _asking("executor", lambda: diagnosis.diagnose_executor(fleet))


def _warehouse(settings: Settings) -> Iterator[Check]:
    if Warehouse.of(settings).is_shared:  # Opening a SQLite file would create it.
        yield Check("warehouse", True, f"{open_warehouse(settings).name} answers, and its schema is current.")


def _store(settings: Settings) -> Iterator[Check]:
    store = Store.of(settings)
    yield Check("store", True, f"{store.uri('')} has {len(store.children('campaigns')):,} campaigns.")


def _asking(service: str, checks: Callable[[], Iterable[Check]]) -> Iterator[Check]:
    try:
        yield from checks()
    except Exception as error:  # One service that is down must not hide the state of the others.
        yield Check(service, False, str(error))
