"""Telling people through Airflow's notifiers, any of which may fail."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

from airflow.sdk import BaseNotifier, Context

from benchfleet.errors import BenchfleetError

log = logging.getLogger(__name__)


class AlertNotSent(BenchfleetError):
    """A notifier failed. News of a change then stays untold, and is sent after the next campaign."""


def notify(notifiers: Sequence[BaseNotifier], context: Context, message: str) -> None:
    """Tries every notifier before it raises."""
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
def noting_failure(failures: set[str]) -> Iterator[None]:
    """For work that must go on when an alert can't be sent."""
    try:
        yield
    except AlertNotSent as error:
        failures.add(str(error))
