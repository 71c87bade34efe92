"""A real Whisper, graphs that optimum exported from it, and a real Piper voice."""

from pathlib import Path

from tests.support.commands import harness

WHISPER = "openai/whisper-tiny"


def outcomes(ran):
    return {name: it["outcome"] for name, it in ran.records.items() if it["kind"] == "criterion"}


def test_whisper_passes_from_one_command(users_cache):
    ran = harness("accept", "--model", WHISPER, "--max-samples", 2)

    assert ran.json["verdicts"] == {"ort-cpu": "PASS"}, ran.stderr
    assert ran.json["cases"][0]["task"] == "automatic-speech-recognition"


def test_optimums_graphs_run_as_they_are(users_cache):
    ran = harness(
        "accept", "--model", "Xenova/whisper-tiny", "--reference", WHISPER, "--max-samples", 1
    )

    assert ran.json["verdicts"] == {"ort-cpu": "PASS"}, ran.stderr


def test_a_voice_passes_and_a_recogniser_understands_it(users_cache):
    """The first run builds the phonemiser's environment."""
    Path("texts.txt").write_text("The battery is low. Please connect the charger soon.\n")
    voice = "rhasspy/piper-voices/en_US-ljspeech-medium"
    ran = harness("accept", "--model", voice, "--data", "texts.txt", "--recogniser", WHISPER)

    criteria = ("startup", "cancellation", "parity", "placement", "memory")
    assert outcomes(ran).items() >= dict.fromkeys(criteria, "passed").items(), ran.stderr
    assert ran.records["accuracy"]["metrics"]["wer"]["values"][0] < 0.5
    assert "more samples would decide" in ran.records["accuracy"]["reason"]
