"""The interface of a signal that the gate watches."""

from ...sessions.activity import Activity
from ...sessions.session import Session


class Signal:
    """A source of busy or quiet samples. The constructor takes the first reading."""

    shows_load = True
    """Whether a quiet sample shows that no other process is using the machine."""
    blind: str | None = None
    """The reason, if any, why the signal cannot separate the harness's load from other load.

    Such a signal is watched only while the gate waits.
    """

    def sample(self) -> list[str]:
        """Return a description of each thing that was busy since the last sample."""
        raise NotImplementedError

    def gaps(self) -> dict[str, str]:
        """Return the parts of the signal that cannot be watched, each with the reason."""
        return {}

    @property
    def activity(self) -> Activity | None:
        """The watched backend's counters at the latest sample, if this signal reads any."""
        return None

    def count_as_ours(self, session: Session) -> None:
        """Leave the session's requests out of the load that this signal reports."""
