"""The example pipeline: a real Whisper on OpenVINO, SmolLM2 and a Piper voice."""

from tests.support.commands import ROOT, harness


def test_the_example_passes_and_speaks_before_its_text_is_finished(users_cache, set_up):
    set_up("ort-openvino")
    example = ROOT / "examples" / "voice-assistant.toml"
    ran = harness("accept", "--pipeline", example, "--max-samples", 1, "--cancel-timeout", 30)

    assert ran.json["verdicts"] == {"pipeline": "PASS"}, ran.stderr
    placed = ran.records["placement"]["evidence"]["stages"]
    assert placed["listen"]["the encoder"]["provider"] == "OpenVINOExecutionProvider"
    (request,) = ran.records["prompts"]["evidence"]["requests"]
    assert request["audio_before_text_ended"], request
