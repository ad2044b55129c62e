"""Computes when a probe is due. Times are epoch seconds."""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, tzinfo

from msgspec import Struct

from buildbeat.common.duration import parse_duration

#: cron runs once a minute, so a longer delay means that cron did not start a cycle.
OVERDUE_SECONDS = 120

_NAMED_SCHEDULES = {
    "hourly": "0 * * * *",
    "daily": "0 0 * * *",
    "weekly": "0 0 * * 0",
    "monthly": "0 0 1 * *",
    "yearly": "0 0 1 1 *",
}
#: A longer interval could end after the largest date that `datetime` supports.
_MAX_INTERVAL_SECONDS = 3000 * 365 * 86400
_SYNTAX_HELP = "use manual, an interval such as 5m or 1h30m, or a quoted cron expression of five fields"


class Schedule(Struct, frozen=True):
    """If neither field is set, the probe runs only on request."""

    seconds: int | None = None
    cron: str | None = None

    def get_due_time(self, last_run_time: float | None, now: float, get_zone: Callable[[], tzinfo]) -> float | None:
        """Return the first scheduled time after `last_run_time`, even if later ones have been missed too."""
        if not (self.seconds or self.cron):
            return None
        if last_run_time is None or last_run_time > now + 60:  # never run, or the clock was set back
            return now
        if self.seconds:
            # Round down to the minute, so that jitter in cron's start time does not delay the probe by a minute.
            return last_run_time - (last_run_time % 60 if self.seconds >= 60 else 0) + self.seconds
        ticks = (tick.timestamp() for tick in self.iter_ticks(datetime.fromtimestamp(last_run_time, get_zone())))
        # In an hour that daylight saving repeats, the first tick may be in the past.
        return next((tick for tick in ticks if tick > last_run_time), None)

    def iter_ticks(self, after: datetime) -> Iterator[datetime]:
        from cronsim import CronSim, CronSimError

        try:
            return CronSim(self.cron or "", after)
        except CronSimError as error:
            raise ValueError(f"invalid cron expression: {str(error).lower()}") from None


def parse_schedule(text: str) -> Schedule:
    """Parse `manual`, an interval or a cron expression. Raise ValueError if `text` is none of these."""
    text = " ".join(text.split())
    if text.lower() == "manual":
        return Schedule()
    if (seconds := parse_duration(re.sub(r"^@?[Ee]very ", "", text))) is not None:
        if not 1 <= seconds <= _MAX_INTERVAL_SECONDS:
            raise ValueError("an interval must be at least a second, and at most 3,000 years")
        return Schedule(seconds=round(seconds))
    text = _NAMED_SCHEDULES.get(text.lower().removeprefix("@"), text)
    if len(text.split()) != 5:
        raise ValueError(f"{text[:60]!r} is not a schedule; {_SYNTAX_HELP}")
    schedule = Schedule(cron=text)
    if next(schedule.iter_ticks(datetime(2000, 1, 1, tzinfo=UTC)), None) is None:
        raise ValueError("this cron expression matches no date")
    return schedule
