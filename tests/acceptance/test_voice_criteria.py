"""The negative controls of a voice's criteria."""

import pytest

from ..support.commands import harness
from ..support.voices import break_voice, voice

__all__ = ["break_voice", "voice"]


def check(voice, criterion, *options):
    ran = harness("accept", "--model", voice, "--only", criterion, "--threads", 1, *options)
    return ran.records[criterion]


@pytest.mark.parametrize(
    ("fault", "timeout", "reason"),
    [
        ("hangs_at_a_cancel", 1, "did not stop"),
        ("works_on_after_a_cancel", 3, "After the cancel, it uses"),
        ("changes_after_a_cancel", 30, "it gave other audio"),
    ],
)
def test_a_bad_cancel_fails(voice, break_voice, monkeypatch, fault, timeout, reason):
    break_voice(fault)
    if fault == "works_on_after_a_cancel":  # On a loaded host, a busy thread gets little time.
        monkeypatch.setattr("edge_harness.tasks.speech.synthesis.cancellation.QUIET_CORES", 0.01)
    record = check(voice, "cancellation", "--cancel-timeout", timeout)

    assert record["outcome"] == "failed"
    assert reason in record["reason"]


def test_the_same_worker_passes_if_it_only_waits_for_the_cancel(voice, break_voice):
    break_voice("waits_for_the_cancel")

    assert check(voice, "cancellation", "--cancel-timeout", 30)["outcome"] == "passed"


def test_audio_that_differs_from_the_cpus_fails_parity(voice, break_voice):
    break_voice("is_too_quiet")
    record = check(voice, "parity")

    assert record["outcome"] == "failed"
    assert "audio: 20.0 dB" in record["reason"]
