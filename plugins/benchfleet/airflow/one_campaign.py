"""The Airflow that `benchfleet run` starts for one campaign. This doesn't import Airflow."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from benchfleet.airflow import names
from benchfleet.airflow.embedded import EmbeddedAirflow
from benchfleet.airflow.rest import AirflowApi
from benchfleet.errors import BadInput
from benchfleet.settings import SHIPPED, Settings

_USUAL_NAME = "benchfleet_suites.py"
_FACTORY_CALL = re.compile(rb"^[^#\n]*\bmake_dags\([^)]*\b__file__", re.MULTILINE)


def airflow_for_one_campaign(suite_file: Path, folder: Path, settings: Settings) -> EmbeddedAirflow:
    """It reads one DAG file, once: parsing the rest of a project's would disturb the first trials."""
    dags = settings.include.parent
    dags = dags if dags.name == "dags" else dags / "dags"
    env = {
        names.ONLY_SUITE_VARIABLE: str(suite_file),
        "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "86400",
        # The file may have other DAGs, whose schedules and assets must start nothing here.
        "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "False",
        # It may also import its neighbours, as it can when Airflow reads the whole folder.
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(dags)])),
    }
    return EmbeddedAirflow(folder, settings, dags=factory_file(dags), env=env)


def factory_file(dags: Path) -> Path:
    """The project's file that calls `make_dags`, since that has its notifiers. Or else the shipped one."""
    # The name that `init` gives it comes first, before any copy.
    for path in sorted(dags.rglob("[!.]*.py"), key=lambda path: (path != dags / _USUAL_NAME, path)):
        with suppress(OSError):
            if _FACTORY_CALL.search(path.read_bytes()):
                return path
    return SHIPPED / "dags" / _USUAL_NAME


def has_dags(api: AirflowApi, dag_ids: Iterable[str]) -> bool:
    """Raises if they will never come."""
    for error in api.get("importErrors")["import_errors"]:
        raise BadInput(f"the project's DAG file can't be imported:\n{error['stack_trace']}")
    return all(api.get(f"dags/{dag_id}") for dag_id in dag_ids)
