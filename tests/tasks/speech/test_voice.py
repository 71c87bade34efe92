import asyncio
from contextlib import asynccontextmanager

import numpy as np
import pytest
import soundfile

from edge_harness.routes.resolve import ResolvedRoute, resolve_named
from edge_harness.routes.table import load_config
from edge_harness.tasks.inference.parity import InferenceParity
from edge_harness.tasks.outputs import OutputCheck
from edge_harness.tasks.speech.synthesis.parity import check_speech, excuse_rounding
from edge_harness.tasks.speech.synthesis.task import TextToSpeech
from edge_harness.tasks.task import case_on

from ...support.commands import harness
from ...support.speech_models import edit_json
from ...support.voices import FOLDER, voice

__all__ = ["voice"]


@asynccontextmanager
async def loaded(voice):
    case = case_on(resolve_named(load_config({"model": str(voice), "threads": 1}), "ort-cpu"))
    try:
        yield await case.model()
    finally:
        await case.close()


async def test_a_voice_streams_by_sentence_and_splits_a_very_long_one(voice):
    async with loaded(voice) as model:
        pieces = [it async for it in model.stream("One. And a second one.")]
        whole = await model("One. And a second one.")
        parts = [it async for it in model.stream("over and over, " * 30)]
        nothing = await model("...")

    assert [it.rate for it in pieces] == [16000, 16000]
    assert np.array_equal(whole.samples, np.concatenate([it.samples for it in pieces]))
    assert len(parts) == 2
    assert nothing.seconds == 0


async def test_a_cancelled_call_leaves_the_voice_usable(voice):
    async with loaded(voice) as model:
        speaking = asyncio.create_task(model("On and on. " * 20_000))
        busy_s = model.program.busy_s
        while model.program.busy_s == busy_s:
            await asyncio.sleep(0.01)
        speaking.cancel()
        await asyncio.wait([speaking])

        assert speaking.cancelled()
        assert (await model("Again.")).seconds > 0


def test_padded_buckets_give_the_audio_of_the_unpadded_reference(voice, monkeypatch):
    is_under_test = property(lambda route: route.worker_script.name == "faulty_voice.py")
    monkeypatch.setattr(ResolvedRoute, "needs_static_shapes", is_under_test)
    monkeypatch.setenv("EDGE_HARNESS_WORKER_ORT_CPU", str(FOLDER / "faulty_voice.py"))
    monkeypatch.setenv("EDGE_HARNESS_FAULTS", "none")
    ran = harness("accept", "--model", voice, "--only", "parity,placement")

    assert ran.status == 0, ran.stderr
    assert len(ran.records["placement"]["evidence"]["parts"]) == 3


def test_run_saves_the_audio(voice):
    ran = harness("run", "--model", voice.parent, "--prompt", "Hello.", "--output", "hello.flac")

    assert ran.json["answer"]["seconds"] == soundfile.info("hello.flac").duration > 0


def test_the_benchmark_records_a_voices_metrics(voice):
    ran = harness("bench", "--model", voice, "--runs", 6, "--threads", 1)

    assert ran.status == 0, ran.stderr
    assert ran.records["inference"]["metrics"].keys() >= {"first_audio_s", "rtf", "stalls"}


def test_a_stall_is_a_sentence_that_comes_after_the_audio_ran_out():
    arrivals = [(0.5, 1), (1.4, 1), (3.0, 2), (4.9, 1), (6.1, 1)]
    timeline = [(at, {"seconds": np.array([seconds])}) for at, seconds in arrivals]

    timings = TextToSpeech().timings({}, timeline, 6.6)

    assert timings == {"first_audio_s": 0.5, "rtf": pytest.approx(1.1), "stalls": 2}


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"audio": {"sample_rate": 0}}, (), "sample_rate"),
        ({"phoneme_type": "pinyin"}, (), "pinyin phonemes"),
        ({}, ("--route", "torch-cpu"), "cannot load ONNX files"),
    ],
)
def test_a_voice_that_cannot_run_is_refused(voice, change, options, message):
    edit_json(voice.with_name("tiny.onnx.json"), **change)
    ran = harness("plan", "--model", voice, *options)

    assert ran.status == 2
    assert message in ran.stdout


def speech(durations, fault=1):
    durations = np.float32(durations)
    frames = np.ceil(durations).astype(np.int32)
    audio = np.sin(np.arange(4 * frames.sum(), dtype=np.float32)) * fault
    return {"durations": durations, "frames": frames, "audio": audio}


@pytest.mark.parametrize(
    ("answer", "outcomes"),
    [
        (speech([90, 5.0001, 9]), {"durations": True, "audio": True}),
        (speech([90, 5.0001, 9], fault=0.5), {"durations": True, "audio": False}),
        (speech([90.0001, 5, 9]), {"durations": True}),
        (speech([90, 7, 9]), {"durations": False, "audio": True}),
        (speech([90, 5]), {"durations": False, "audio": False}),
    ],
)
def test_audio_is_compared_up_to_a_phoneme_that_was_rounded_differently(answer, outcomes):
    checks = check_speech(answer, speech([90, 5, 9]), 70)

    assert {it.name: it.ok for it in checks} == outcomes


@pytest.mark.parametrize("has_audio", [True, False])
def test_audio_that_was_never_compared_is_unverified(has_audio):
    parity, graph = InferenceParity(), {"output": False, "durations": True, "frames": False}
    parity.add("the graph", [OutputCheck(*it) for it in graph.items()])
    parity.add("the reference", [OutputCheck("audio", True)] * has_audio)

    excuse_rounding(parity, answers_are_the_devices=True)

    assert all(check.ok for _, check in parity.outputs)
    assert bool(parity.unverified) != has_audio
