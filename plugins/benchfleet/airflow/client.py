"""A running Airflow and its campaigns' runs, through the REST API. This doesn't import Airflow."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Self
from urllib.parse import quote
from uuid import uuid4

import httpx

from benchfleet.airflow import names
from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.schema.outcome import Answer, HostProgress
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.fleet import LOCAL
from benchfleet.suite.suite import Suite

_PARSE_PATIENCE_S = 120
_ATTEMPTS = 3


class AirflowUnreachable(BenchfleetError):
    """Airflow gave no answer, or answered with a server's error."""


class AlreadyExists(BadInput):
    """Airflow already has what a request would create."""


@dataclass
class AirflowApi:
    """A client of Airflow's REST API, which logs in when it needs a token."""

    url: str
    username: str = ""
    password: str = field(default="", repr=False)
    token: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        # A proxy from the environment must not get the embedded Airflow's traffic.
        is_local = httpx.URL(self.url).host in ("127.0.0.1", "localhost")
        self._client = httpx.Client(base_url=self.url, timeout=60, trust_env=not is_local)

    @classmethod
    def configured(cls) -> Self | None:
        """Returns a client of the Airflow at BENCHFLEET_AIRFLOW_URL, if that is set."""
        if not (url := os.environ.get("BENCHFLEET_AIRFLOW_URL")):
            return None
        if not url.startswith(("http://", "https://")):
            raise BadInput("BENCHFLEET_AIRFLOW_URL must start with http:// or https://")
        login = (os.environ.get(f"BENCHFLEET_AIRFLOW_{part}", "") for part in ("USER", "PASSWORD", "TOKEN"))
        return cls(url, *login)

    def get(self, path: str, **query: Any) -> Any:
        """Returns the JSON at a path under `api/v2/`, or None if nothing is there."""
        return self.request("GET", path, params=query)

    def get_all(self, path: str, collection: str, **query: Any) -> list[Any]:
        """Returns the items of a `collection` from all of its pages."""
        items: list[Any] = []
        while page := self.get(path, offset=len(items), limit=100, **query):
            items += page[collection]
            if not page[collection] or len(items) >= page["total_entries"]:
                break
        return items

    def request(self, method: str, path: str, **arguments: Any) -> Any:
        """Returns the JSON answer to a request, or None for a 404. Other refusals raise BadInput."""
        response = self._authorised(method, f"api/v2/{path}", **arguments)
        if response.status_code == 404:
            return None
        if response.is_client_error:
            kind = AlreadyExists if response.status_code == httpx.codes.CONFLICT else BadInput
            raise kind(f"Airflow refused {method} {path}: {response.text[:500]}")
        return response.json()

    def _authorised(self, method: str, path: str, **arguments: Any) -> httpx.Response:
        for _ in range(2):  # A token can expire during a long campaign.
            if not self.token:
                login = self._send(
                    "POST", "auth/token", json={"username": self.username, "password": self.password}
                )
                if not login.is_success:
                    raise BadInput(f"{self.url} refused the login; set BENCHFLEET_AIRFLOW_USER and _PASSWORD")
                self.token = login.json()["access_token"]
            response = self._send(
                method, path, headers={"Authorization": f"Bearer {self.token}"}, **arguments
            )
            if response.status_code not in (401, 403) or not self.username:
                break
            self.token = ""
        return response

    def _send(self, method: str, path: str, **arguments: Any) -> httpx.Response:
        try:
            # A 500 can be a passing fault of Airflow's database. It doesn't prove that nothing was done,
            # so a request that creates something must name it.
            for _ in range(_ATTEMPTS):
                response = self._client.request(method, path, **arguments)
                if response.status_code != httpx.codes.INTERNAL_SERVER_ERROR:
                    break
        except httpx.TransportError as error:
            raise AirflowUnreachable(f"Airflow at {self.url} doesn't answer: {error}") from None
        if response.is_server_error:
            raise AirflowUnreachable(f"Airflow at {self.url} answered {response.status_code} to {path}")
        return response


def run_path(dag_id: str, run_id: str) -> str:
    """Returns a DAG run's path in the REST API."""
    return f"dags/{dag_id}/dagRuns/{quote(run_id, safe='')}"


def typed_config(suite: Suite, config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's config with a command line's text typed, since Airflow checks it against the form."""
    variables = suite.all_variables()
    return {
        name: variables[name].for_form(value) if name in variables else value
        for name, value in config.items()
    }


def reparse_dags(api: AirflowApi) -> None:
    """Asks Airflow to parse the DAG file again, and waits up to two minutes until it has."""
    path = f"dags/{names.trial_dag_id(LOCAL)}"
    asked_at, deadline_s, was_asked = datetime.now(UTC), time.monotonic() + _PARSE_PATIENCE_S, False
    while time.monotonic() < deadline_s:
        if dag := api.get(path):
            if datetime.fromisoformat(dag["last_parsed_time"]) > asked_at:
                return
            if not was_asked:
                with suppress(AlreadyExists):  # Someone else's request is waiting, and serves both.
                    api.request("PUT", f"parseDagFile/{dag['file_token']}")
                was_asked = True
        time.sleep(0.5)


@dataclass
class CampaignRun:
    """A run of a suite's DAG, followed from outside Airflow."""

    api: AirflowApi
    dag_id: str
    run_id: str
    _campaign: Campaign | None = None

    @classmethod
    def trigger(cls, api: AirflowApi, suite: str, config: Mapping[str, Any]) -> Self:
        """Starts a run of the suite with this config, and returns it."""
        dag_id = names.campaign_dag_id(suite)
        dag = api.get(f"dags/{dag_id}")
        if dag is None or dag["is_stale"]:
            raise BadInput(f"Airflow at {api.url} has no DAG {dag_id}; put the suite in its include/suites/")
        if dag["is_paused"]:
            raise BenchfleetError(f"{dag_id} is paused; unpause it at {api.url}")
        # With an id of our own, a request that is sent twice makes one run, and a lost answer loses none.
        run = cls(api, dag_id, f"manual__{datetime.now(UTC):%Y-%m-%dT%H:%M:%S}_{uuid4().hex[:8]}")
        body = {"dag_run_id": run.run_id, "logical_date": None, "conf": dict(config)}
        try:
            if api.request("POST", f"dags/{dag_id}/dagRuns", json=body) is None:
                raise BenchfleetError(f"Airflow at {api.url} no longer has the DAG {dag_id}")
        except (AlreadyExists, AirflowUnreachable):
            if api.get(run.path) is None:
                raise
        return run

    @property
    def path(self) -> str:
        """The run's path in the REST API."""
        return run_path(self.dag_id, self.run_id)

    def state(self) -> str:
        """Returns the run's state in Airflow, such as `running`."""
        return str(self.api.get(self.path)["state"])

    def campaign(self) -> Campaign | None:
        """Returns its campaign, or None until that has been planned."""
        if self._campaign is None and (stored := self.xcom(names.PLAN, names.CAMPAIGN_KEY)):
            self._campaign = Campaign.model_validate(stored)
        return self._campaign

    def answer(self) -> Answer | None:
        """Returns an ended experiment's answer. It needs no warehouse, which a CI job may not reach."""
        stored = self.xcom(names.ANALYSE, names.ANSWER_KEY)
        return Answer.model_validate(stored) if stored else None

    def follow_ups(self) -> list[Self]:
        """Returns the runs that this one started, as its suite's `confirm` asks."""
        run_ids = self.xcom(names.ANALYSE, names.FOLLOW_UPS_KEY) or ()
        return [type(self)(self.api, self.dag_id, run_id) for run_id in run_ids]

    def ended_trials(self) -> int:
        """Returns how many of its trials' runs have ended."""
        if (campaign := self.campaign()) is None:
            return 0
        pattern = f"{campaign.id}-%.{campaign.resumption}" if campaign.resumption else f"{campaign.id}-"
        runs = self.api.get("dags/~/dagRuns", run_id_pattern=pattern, state=list(names.ENDED), limit=1)
        return int(runs["total_entries"])

    def xcom(self, task_id: str, key: str, map_index: int = -1) -> Any:
        """Returns one of its tasks' XCom values, or None."""
        path = f"{self.path}/taskInstances/{task_id}/xcomEntries/{key}"
        entry = self.api.get(path, map_index=map_index, stringify=False)
        return entry and entry["value"]

    def last_known(self) -> tuple[Campaign | None, dict[str, HostProgress]]:
        """Returns the campaign and its lanes' progress, as far as a failing Airflow still tells them."""
        progress: dict[str, HostProgress] = {}
        with suppress(BenchfleetError):
            if campaign := self.campaign():
                progress.update(names.progress_by_lane(campaign, self.xcom))
        return self._campaign, progress

    def cancel(self) -> None:
        """Marks the run failed. Its jobs then stop, and it goes on to load what it has."""
        self.api.request("PATCH", self.path, json={"state": "failed"})
