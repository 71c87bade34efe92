"""Detect wrong clocks. A board without a battery may start in 1970, or at its last shutdown."""

from datetime import UTC, datetime, timedelta

BEGINNING = datetime.min.replace(tzinfo=UTC)

_EARLIEST_RESULT = datetime(2024, 1, 1, tzinfo=UTC)
"""The tools whose results a history can hold did not exist before this date."""
_EARLIEST_PRESENT = datetime(2026, 12, 26, tzinfo=UTC)
"""The date of the first release. The clock of the host that reads the history may be wrong too."""
_TIME_ZONE_ERROR = timedelta(days=1)


class Clocks:
    """A source of sort times for runs. Runs must be added in the history's order."""

    def __init__(self) -> None:
        self._limit = max(datetime.now(UTC), _EARLIEST_PRESENT) + _TIME_ZONE_ERROR
        self._latest: dict[str, datetime] = {}

    def sort_time(self, host: str, recorded: datetime) -> datetime:
        """Return the recorded time if it is plausible, or else the host's latest time so far."""
        latest = self._latest.get(host, BEGINNING)
        if not _EARLIEST_RESULT <= recorded <= self._limit:
            return latest
        self._latest[host] = max(latest, recorded)
        return recorded
