"""Progress is a live bar on a terminal, and plain lines anywhere else."""

import logging
import sys

import pytest

from edge_harness.cli.progress import showing_progress
from edge_harness.models.hub import _LoggedProgress

HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


@pytest.fixture
def shown(capsys, monkeypatch):
    def show(work, on_terminal):
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setenv("FORCE_COLOR", "1")  # CI services set it, and still want plain lines.
        monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
        with showing_progress():
            work()
        return capsys.readouterr().err

    return show


def download():
    with _LoggedProgress(total=64 << 20, desc="[red]weights") as bar:
        bar.update(64 << 20)
    print("the first token", file=sys.stderr)


def test_a_log_gets_plain_lines(shown):
    assert shown(download, on_terminal=False).splitlines() == [
        "  [red]weights: 0 MiB of 64 MiB",
        "  [red]weights: 64 MiB of 64 MiB",
        "the first token",
    ]


def test_a_terminal_gets_a_bar_that_ends_with_the_download(shown):
    live, after = shown(download, on_terminal=True).split(SHOW_CURSOR)
    assert live.startswith(HIDE_CURSOR)
    assert "[red]weights: 0 MiB of 64 MiB" in live
    assert after.endswith("[red]weights: 64 MiB of 64 MiB\nthe first token\n")


def test_the_cursor_comes_back_when_work_stops_half_way(shown):
    def export():
        logging.getLogger("edge_harness").info("3 s", extra={"progress": (0, None)})

    assert SHOW_CURSOR in shown(export, on_terminal=True).partition("3 s")[2]
