"""Pipelines on real runtimes: the example, with Whisper on OpenVINO, and a llama.cpp stage."""

from pathlib import Path

from edge_harness.backends.llamacpp.program import VARIABLE
from tests.support.commands import ROOT, harness
from tests.support.gguf_files import write_alphabet
from tests.support.pipelines import write_pipeline


def test_the_example_speaks_before_its_text_is_finished(users_cache, set_up):
    """Cancellation and parity would load all three models again. tests/ runs them on tiny ones."""
    set_up("ort-openvino")
    example = ROOT / "examples" / "voice-assistant.toml"
    only = ("--only", "prompts,placement,memory")
    ran = harness("accept", "--pipeline", example, "--max-samples", 1, *only)

    assert ran.status == 0, ran.stderr
    placed = ran.records["placement"]["evidence"]["stages"]
    assert placed["listen"]["the encoder"]["provider"] == "OpenVINOExecutionProvider"
    (request,) = ran.records["prompts"]["evidence"]["requests"]
    assert request["audio_before_text_ended"], request


def test_a_stage_runs_on_llama_cpp(built, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(built("llama-server") / "env/bin/llama-server"))
    stage = {"model": write_alphabet(Path("alphabet.gguf")), "chat": False, "max-tokens": 4}
    file = write_pipeline(recite=stage | {"prompt": "{input} abc"})
    options = ("--pipeline", file, "--threads", 1, "--max-samples", 1, "--cancel-timeout", 30)
    ran = harness("accept", *options, "--only", "prompts,cancellation,placement")

    assert ran.status == 0, ran.stderr
    evidence = ran.records["prompts"]["evidence"]
    assert evidence["requests"][0]["outputs"] == {"recite": "defg"}
    assert evidence["slow_consumer"]["cannot_pause"] == ["recite"]
