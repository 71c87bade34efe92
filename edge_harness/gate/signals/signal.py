"""The interface of a signal that the gate watches."""

from ...sessions.activity import Activity
from ...sessions.session import Session


class Signal:
    """Its constructor takes the reading that the first sample is compared with."""

    shows_load = True
    """Whether its quiet says that nobody else uses the machine."""
    blind: str | None = None
    """Why it cannot tell our own load from others'. It is then watched only while we wait."""

    def sample(self) -> list[str]:
        """What was busy since the last sample."""
        raise NotImplementedError

    def gaps(self) -> dict[str, str]:
        """The parts of it that cannot be watched, each with the reason."""
        return {}

    @property
    def activity(self) -> Activity | None:
        """The watched backend's counters at the latest sample, if this signal reads any."""
        return None

    def count_as_ours(self, session: Session) -> None:
        """Leave the session's requests out of the load that this signal reports."""
