"""Show a command's progress on its standard error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..progress import ProgressDisplay


@contextmanager
def showing_progress() -> Iterator[None]:
    with ProgressDisplay(sys.stderr).showing():
        yield
