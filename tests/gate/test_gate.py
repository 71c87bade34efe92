import logging
import threading

import pytest

from edge_harness import DirtyWindow, NoWindow, clean_window
from edge_harness.config.settings import Settings
from edge_harness.gate.gate import Gate
from edge_harness.machine.osfiles import Unreadable

from ..support.commands import eventually
from ..support.signals import Scripted


def gate_with(unwatched=None, poll=0.002, window_timeout=30, **signals):
    settings = Settings(poll=poll, confirm=3, window_timeout=window_timeout)
    return Gate(settings, signals, unwatched or {})


def test_a_window_opens_only_after_enough_quiet_samples_in_a_row(caplog):
    caplog.set_level(logging.INFO, "edge_harness")
    cpu = Scripted(None, None, "a browser", None, None, "a browser")
    with gate_with({"gpu": "none here"}, poll=0.01, cpu=cpu) as gate, gate.open() as window:
        assert cpu.samples >= 6 + 3

    assert "Waiting for a clean window: cpu: a browser" in caplog.messages
    record = window.to_json()
    assert record.pop("opened_at")
    assert record.items() >= {"clean": True, "reasons": [], "poll_s": 0.01, "confirm": 3}.items()
    assert (record["watched"], record["unwatched"]) == (["cpu"], {"gpu": "none here"})


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        ("a browser", "cpu: a browser"),
        (Unreadable("gone"), "cpu: dropped out (gone)"),
        (KeyError("bug"), "cpu: dropped out (KeyError('bug'))"),
    ],
)
def test_one_busy_sample_makes_the_window_dirty_permanently(event, reason):
    cpu, told = Scripted(), threading.Event()
    with gate_with(cpu=cpu) as gate, gate.open() as window:
        window.on_dirty = told.set
        cpu.script.append(event)
        assert told.wait(10)

    assert (window.clean, window.reasons, len(window.dirty_samples)) == (False, [reason], 1)
    with pytest.raises(DirtyWindow, match="cpu: "):
        window.raise_if_dirty()


def test_what_happens_after_the_last_poll_is_seen():
    cpu = Scripted()
    with gate_with(poll=0.05, cpu=cpu) as gate, gate.open() as window:
        cpu.otherwise = "a browser"
    assert not window.clean


def test_quiet_carries_over_to_the_next_window_unless_it_ended():
    cpu = Scripted()
    with gate_with(poll=0.05, cpu=cpu) as gate:
        with gate.open() as first:
            pass
        with gate.open() as second:
            pass
        cpu.script.append("a browser")
        with gate.open() as third:
            pass

    assert all(window.clean for window in (first, second, third))
    assert second.waited_s < 0.1 <= min(first.waited_s, third.waited_s)


def test_the_timeout_is_for_all_waits_together():
    with gate_with(window_timeout=0.2, cpu=Scripted(otherwise="a browser")) as gate:
        for _ in range(2):
            with pytest.raises(NoWindow, match=r"--window-timeout.*cpu: a browser"), gate.open():
                pytest.fail("It opened.")
    assert gate.window.waited_s < 0.2 <= gate.waited_s
    assert (gate.window.clean, gate.window.reasons) == (False, ["cpu: a browser"])


def test_a_signal_that_cannot_exclude_own_load_is_watched_only_while_waiting():
    cpu = Scripted("a browser", "a browser", blind="the server is on another host")
    with gate_with(server=Scripted(), cpu=cpu) as gate, gate.open() as window:
        assert not cpu.script
        cpu.otherwise = "the server"
        assert eventually(lambda: window.samples > 2, 10)

    assert (window.clean, window.watched) == (True, ["server"])
    assert "another host" in window.unwatched["cpu"]


@pytest.mark.parametrize("traits", [{"shows_load": False}, {"blind": "why not"}])
def test_without_a_load_signal_no_window_is_clean(traits):
    with gate_with(thermal=Scripted(**traits)) as gate, gate.open() as window:
        pass
    assert not window.clean
    assert not window.was_disturbed  # So no retry is spent on it.


def test_a_tolerated_signal_is_recorded_and_keeps_the_window_clean():
    thermal = Scripted()
    with gate_with(cpu=Scripted(), thermal=thermal) as gate, gate.open(("thermal",)) as window:
        thermal.otherwise = "throttled"
    assert window.clean
    assert window.dirty_samples[0]["busy"] == {"thermal": "throttled"}


def test_the_library_raises_unless_the_window_was_clean():
    with clean_window(signals="cpu", max_foreign_cpu=10_000, poll=0.01, confirm=1) as window:
        assert "edge-gate" in [thread.name for thread in threading.enumerate()]
    assert (window.clean, window.watched) == (True, ["cpu"])
    with pytest.raises(DirtyWindow, match="load signals"), clean_window(signals="server"):
        pass
    assert "edge-gate" not in [thread.name for thread in threading.enumerate()]
