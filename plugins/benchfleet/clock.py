"""Time, passed in so that tests can replay hours in a moment."""

import time
from datetime import datetime, timezone, tzinfo

UTC = timezone.utc


class Clock:
    """The machine's real clocks."""

    def monotonic_s(self) -> float:
        """Returns the seconds on a clock that never goes back, for measuring durations."""
        return time.monotonic()

    def unix_s(self) -> float:
        """Returns the wall-clock time. It can jump, so never use it for a duration."""
        return time.time()

    def sleep(self, seconds: float) -> None:
        """Waits this long, or not at all for a negative time."""
        time.sleep(max(seconds, 0))

    def now(self) -> datetime:
        """Returns the wall-clock time in UTC."""
        return datetime.fromtimestamp(self.unix_s(), UTC)


def in_utc(moment: datetime, assumed: tzinfo = UTC) -> datetime:
    """Returns the same moment in UTC. One with no zone, as SQLite and people give, is in `assumed`."""
    return (moment if moment.tzinfo else moment.replace(tzinfo=assumed)).astimezone(UTC)
