"""Sending alerts through Airflow's notifiers, and a suite's `notify` as notifiers that use Apprise."""

import copy
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast
from urllib.parse import parse_qsl

from airflow.sdk import BaseHook, BaseNotifier, Context
from airflow.sdk.log import mask_secret

from benchfleet.errors import BenchfleetError
from benchfleet.suite.suite import Target

log = logging.getLogger(__name__)


class AlertNotSent(BenchfleetError):
    """A notifier failed. News of a change then stays untold, and is sent after the next campaign."""


def notify(notifiers: Sequence[BaseNotifier], context: Context, message: str) -> None:
    """Sends the message through every notifier, and then raises AlertNotSent if any failed."""
    failures = []
    for notifier in notifiers:
        try:
            # A notifier renders its templates in place, and the text must never be rendered a second time.
            copy.deepcopy(notifier)(cast(Context, {**context, "benchfleet_message": message}))
        except AlertNotSent as error:
            failures.append(str(error))
        except Exception as error:
            log.exception("An alert was not sent")
            # Only the type: a webhook's error can quote its secret URL, which the log masks.
            failures.append(f"{type(notifier).__name__} raised {type(error).__name__}")
    if failures:
        raise AlertNotSent(
            f"An alert was not sent: {', '.join(failures)}. See the log of the task `analyse`."
        )


@contextmanager
def collecting_alert_failures(failures: set[str]) -> Iterator[None]:
    """Adds an AlertNotSent's message to `failures` in place of raising it."""
    try:
        yield
    except AlertNotSent as error:
        failures.add(str(error))


class SuiteNotifier(BaseNotifier):
    """A notifier for the `number`th entry of a suite's `notify`."""

    def __init__(self, target: Target, number: int) -> None:
        super().__init__()
        self._target, self._name = target, f"notify[{number}]"

    def notify(self, context: Context) -> None:
        """Sends the context's `benchfleet_message` through Apprise."""
        import apprise  # Slow to import, and most nights have no news.

        url = self._url()
        mask_secret(url)
        # Apprise knows the webhooks of Slack and others by their addresses. Any other gets JSON.
        service = apprise.Apprise.instantiate(url)
        if service is None and url.startswith("http"):
            # Apprise would take the query for options of its own, and send none of it.
            address, _, query = url.partition("?")
            if service := apprise.Apprise.instantiate(address.replace("http", "json", 1)):
                cast(Any, service).params = dict(parse_qsl(query, keep_blank_values=True))
        if service is None:
            raise AlertNotSent(f"{self._name} is not a URL that Apprise knows")
        if service.overflow_mode == apprise.OverflowMode.UPSTREAM:  # Discord and Telegram refuse a long one.
            service.overflow_mode = apprise.OverflowMode.SPLIT
        title, body = context["dag"].dag_id, str(dict(context)["benchfleet_message"])
        if not apprise.Apprise(service).notify(body, title, body_format=apprise.NotifyFormat.TEXT):
            raise AlertNotSent(f"{self._name} ({service.service_name}) refused it or didn't answer")

    def _url(self) -> str:
        target = self._target
        if target.connection:
            url = BaseHook.get_connection(target.connection).password
            source = f"the password of {target.connection}"
        else:
            url, source = target.url or os.environ.get(str(target.env)), f"the variable {target.env}"
        if not url:
            raise AlertNotSent(f"{self._name} has no URL; put one in {source}")
        return url.strip()
