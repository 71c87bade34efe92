"""The tiny random Whisper. Its reference is transformers' own `generate`."""

import shutil

import numpy as np
import pytest
import soundfile

from edge_harness.config.cache import CACHE_VARIABLE
from edge_harness.routes.resolve import ResolvedRoute
from edge_harness.tasks.speech.recognition.transcripts import check_transcript
from edge_harness.worker.inference.parts import text_to_array

from ...support.commands import harness
from ...support.speech_models import edit_json, melody, write_recordings, write_whisper


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper") / "checkpoint")


@pytest.fixture
def accept(checkpoint, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(checkpoint.with_name("cache")))  # To export it once.
    return lambda *options, model=checkpoint: harness(
        "accept", "--model", model, "--threads", 1, *options
    )


@pytest.fixture
def recordings(tmp_path):
    """Two short recordings, and two that take several windows."""
    folder = write_recordings(tmp_path / "data", 2, rate=44100)
    for seed, seconds in ((2, 1.02), (3, 4.5)):
        soundfile.write(folder / f"long-{seed}.flac", melody(seed, seconds, 8000), 8000)
    return folder


def test_a_checkpoint_transcribes_audio_of_any_length_as_transformers_does(accept, recordings):
    for path in [*recordings.iterdir()]:
        path.with_suffix(".txt").write_text("ba de ki")
    records = accept("--data", recordings, "--only", "parity,placement,accuracy").records

    assert records["parity"]["outcome"] == "passed", records["parity"]["reason"]
    assert records["placement"]["evidence"]["parts"].keys() == {"the encoder", "the decoder"}
    metrics = records["accuracy"]["metrics"]
    assert metrics["wer_vs_reference"]["values"] == [0]
    assert metrics["wer"]["values"][0] > 1


def test_pytorch_runs_a_checkpoint_that_names_its_language(accept, checkpoint, tmp_path):
    model = shutil.copytree(checkpoint, tmp_path / "french")
    edit_json(model / "generation_config.json", language="french", task="translate")
    data = write_recordings(tmp_path / "data", 2)
    ran = accept("--route", "torch-cpu", "--data", data, "--only", "parity,placement", model=model)

    assert ran.status == 0, ran.stderr


def test_a_quantised_export_runs_with_one_static_shape(accept, tmp_path, monkeypatch):
    monkeypatch.setattr(ResolvedRoute, "needs_static_shapes", True)
    data = write_recordings(tmp_path / "data", 4)
    ran = accept("--dtype", "a16w8", "--data", data, "--only", "parity,placement")

    assert ran.status == 0, ran.stderr
    assert ran.records["placement"]["evidence"]["parts"].keys() == {"the encoder", "the decoder"}


def test_the_budget_grows_with_the_longest_recording(checkpoint, tmp_path):
    def budget(*options):
        return harness("plan", "--model", checkpoint, *options).json["budget"]["peak_bytes"]

    soundfile.write(tmp_path / "meeting.flac", np.zeros(600 * 8000, np.int16), 8000)

    assert budget("--data", tmp_path) - budget() > 600 * 4 * (8000 + 16000)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config", {"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForCTC"]}, "only Whisper"),
        ("generation_config", {"no_timestamps_token_id": None}, "no_timestamps_token_id"),
    ],
)
def test_a_model_that_cannot_run_is_refused(tmp_path, file, change, message):
    edit_json(write_whisper(tmp_path / "model") / f"{file}.json", **change)
    ran = harness("plan", "--model", tmp_path / "model")

    assert ran.status == 2
    assert message in ran.stdout


def steps(choices, text, margin=1.0, error=0.0):
    logits = np.float32(np.random.default_rng(0).normal(0, 5, (len(choices), 64)))
    logits[2:] += error
    margins = np.full(len(choices), margin)
    return {
        "choices": np.array(choices),
        "margins": margins,
        "logits": logits,
        "text": text_to_array(text),
    }


@pytest.mark.parametrize(
    ("answer", "outcomes"),
    [
        (steps([1, 2, 3], "a b"), [True, True]),
        (steps([1, 5, 6, 7], "a c", margin=0.001, error=9), [True, True]),
        (steps([1, 5, 6, 7], "a c"), [True, False]),
        (steps([1, 2, 3], "a b", error=0.1), [False, True]),
        (steps([1, 2, 3], "a c", margin=0.001), [True, False]),
    ],
)
def test_only_a_near_tie_may_change_a_transcript(answer, outcomes):
    assert [it.ok for it in check_transcript(answer, steps([1, 2, 3], "a b"), 70)] == outcomes
