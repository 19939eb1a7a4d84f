"""A suite's `notify`, as Airflow notifiers that send through Apprise."""

import os
import re

from airflow.sdk import BaseHook, BaseNotifier, Context
from airflow.sdk.log import mask_secret

from benchfleet.airflow.notifying import AlertNotSent
from benchfleet.suite.notify import Target


class SuiteNotifier(BaseNotifier):
    def __init__(self, target: Target, number: int) -> None:
        super().__init__()
        self._target, self._name = target, f"notify[{number}]"

    def notify(self, context: Context) -> None:
        import apprise  # Slow to import, and most nights have no news.

        url = self._url()
        mask_secret(url)
        # Apprise knows the webhooks of Slack and others by their addresses. Any other gets JSON.
        service = apprise.Apprise.instantiate(url) or apprise.Apprise.instantiate(
            re.sub("^http", "json", url)
        )
        if service is None:
            raise AlertNotSent(f"{self._name} is not a URL that Apprise knows")
        title, body = context["dag"].dag_id, str(dict(context)["benchfleet_message"])
        if not apprise.Apprise(service).notify(body, title, body_format=apprise.NotifyFormat.TEXT):
            raise AlertNotSent(f"{self._name} ({service.service_name}) refused it or didn't answer")

    def _url(self) -> str:
        target = self._target
        if target.connection:
            url, source = (
                BaseHook.get_connection(target.connection).password,
                f"the password of {target.connection}",
            )
        else:
            url, source = target.url or os.environ.get(str(target.env)), f"the variable {target.env}"
        if not url:
            raise AlertNotSent(f"{self._name} has no URL; put one in {source}")
        return url.strip()
