"""The plugin that Airflow finds by entry point. Every Airflow process imports this, tasks too."""

import asyncio
from contextlib import nullcontext
from typing import Any

from airflow.configuration import conf
from airflow.plugins_manager import AirflowPlugin


class _LazyPages:
    """An ASGI app that imports the pages, and pandas with them, at their first request."""

    _app: Any = None

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        # In a thread: the server that waits for the import also answers running tasks.
        self._app = self._app or await asyncio.to_thread(self._load, scope["app"])
        await self._app(scope, receive, send)

    @staticmethod
    def _load(airflow_app: Any) -> Any:
        from benchfleet.airflow.pages import pages_app

        return pages_app(airflow_app)


class OneWriterAtATime:
    """Middleware that lets one request at a time change Airflow's database, if that is SQLite.

    A request keeps SQLite's only write lock until the server's event loop gets to its commit. But Airflow
    writes the audit log on that loop, so a second request would stop it, and each would wait for the other.
    """

    def __init__(self, app: Any) -> None:
        self._app, self._lock = app, asyncio.Lock()
        self._is_sqlite = conf.get("database", "sql_alchemy_conn").startswith("sqlite")

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        """Passes a request on, after those before it if it can write."""
        is_airflows = "/api/v2/" in scope.get("path", "") or "/execution/" in scope.get("path", "")
        may_write = is_airflows and scope.get("method", "GET") not in ("GET", "HEAD")
        async with self._lock if self._is_sqlite and may_write else nullcontext():
            await self._app(scope, receive, send)


class BenchfleetPlugin(AirflowPlugin):
    """Mounts the results pages at `/benchfleet`, and links to them from Airflow's UI."""

    name = "benchfleet"
    fastapi_apps = [{"name": "benchfleet", "app": _LazyPages(), "url_prefix": "/benchfleet"}]
    fastapi_root_middlewares = [{"name": "benchfleet", "middleware": OneWriterAtATime}]
    external_views = [
        {
            "name": "Benchfleet",
            "href": "benchfleet/",  # Relative, so the UI resolves it against its base URL.
            "url_route": "benchfleet",
            "destination": "nav",
            "nav_top_level": True,
        },
        *(
            {
                "name": "Campaign",
                "href": "benchfleet/campaign?dag={DAG_ID}&run={RUN_ID}",
                "url_route": f"benchfleet-{destination}",
                "destination": destination,
            }
            for destination in ("dag_run", "task_instance")
        ),
    ]
