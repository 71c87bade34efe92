"""Progress is a live bar on a terminal, and plain lines anywhere else."""

import logging
import sys

import pytest

from edge_harness.cli.progress import showing_progress
from edge_harness.models.hub import _LoggedProgress
from edge_harness.plugin import progress

from ..support.commands import harness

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


@pytest.mark.parametrize("on_terminal", [False, True])
def test_a_silent_criterion_says_that_it_is_running(tiny_model, monkeypatch, on_terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress._UncapturedTerminal, "isatty", lambda _: on_terminal)
    for name in ("BAR_SILENCE_S", "LOG_SILENCE_S", "OTHER_BAR_S"):
        monkeypatch.setattr(progress, name, 0.01)

    ran = harness("accept", "--model", tiny_model, "--only", "startup")

    assert "ort-cpu: checking startup, 0 s" in ran.stderr
    assert ran.stderr.count(HIDE_CURSOR) == ran.stderr.count(SHOW_CURSOR)
    assert (HIDE_CURSOR in ran.stderr) == on_terminal
