"""The plugin that Airflow finds by entry point. Every Airflow process imports this, tasks too."""

import asyncio
from typing import Any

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


class BenchfleetPlugin(AirflowPlugin):
    """Mounts the results pages at `/benchfleet`, and links to them from Airflow's UI."""

    name = "benchfleet"
    fastapi_apps = [{"name": "benchfleet", "app": _LazyPages(), "url_prefix": "/benchfleet"}]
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
