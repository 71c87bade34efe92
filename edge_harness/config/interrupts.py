"""Treat SIGTERM and SIGHUP like Ctrl-C, so that a run that is stopped still cleans up."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
_REPEAT_S = 2
"""`timeout` and a closing terminal send their signal twice. The repeat must not stop cleanup."""


@contextmanager
def stop_signals_as_ctrl_c() -> Iterator[None]:
    """Handle SIGTERM and SIGHUP like SIGINT, unless they are ignored or already handled."""
    pid, last_s = os.getpid(), -math.inf

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal last_s
        if os.getpid() != pid:  # A forked child inherits this handler.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if time.monotonic() - last_s > _REPEAT_S:
            last_s = time.monotonic()
            # asyncio installs its own SIGINT handler, and a background job has none.
            handler = signal.getsignal(signal.SIGINT)
            (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)

    with ExitStack() as restore:
        for number in (
            _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        ):
            if signal.getsignal(number) == signal.SIG_DFL:
                restore.callback(signal.signal, number, signal.signal(number, interrupt))
        yield
