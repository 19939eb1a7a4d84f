"""An Airflow as a team has it: under a path, on a PostgreSQL warehouse, with a user who may only look."""

from benchfleet.airflow.embedded import EmbeddedAirflow
from tests.scheduler.fixtures import Embedded

# Its first trial crashes. The others draw a progress bar, and end no line, until their gate opens.
WATCHED = """
import os, sys, time
print("loading", end="")
if os.environ["BENCHFLEET_TRIAL_ID"].endswith("-1"):
    raise ValueError("no data")
while not os.path.exists(sys.argv[1]):
    print("\\r42%|####", end="", file=sys.stderr, flush=True)
    time.sleep(0.5)
"""
AUTH_MANAGER = """
from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class ByDag(SimpleAuthManager):
    def is_authorized_dag(self, *, user, details=None, **asked):
        is_hidden = user.username == "viewer" and details and details.id == "benchfleet.secret"
        return not is_hidden and super().is_authorized_dag(user=user, details=details, **asked)
"""


class TeamsAirflow(EmbeddedAirflow):
    @property
    def url(self):
        return f"{super().url}/team/airflow"

    def _environment(self, url):
        env = super()._environment(url)
        (self.folder / "by_dag.py").write_text(AUTH_MANAGER)
        return env | {
            "PYTHONPATH": ":".join(filter(None, [str(self.folder), env.get("PYTHONPATH")])),
            "AIRFLOW__CORE__AUTH_MANAGER": "by_dag.ByDag",
            "BENCHFLEET_WAREHOUSE": self._settings.warehouse_url,
        }


def teams(folder, warehouse_url, webhook_url):
    team = Embedded(folder, warehouse_url, TeamsAirflow)
    (script := folder / "watched.py").write_text(WATCHED)
    command = ["{python}", str(script), f"{team.project.diary_file('watched')}.go"]
    gated = team.project.job("watched", "gated", command=command)
    team.project.write_suite("watched", gated, repetitions=3, min_usable_pct=0)
    team.project.write_suite("crash", team.project.job("crash", "crash"), notify=webhook_url)
    return team
