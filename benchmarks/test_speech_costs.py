"""Whisper and a Piper voice against plain scripts: throughput, word error rate and the budget."""

import gzip
import re
import subprocess
import time

import jiwer
import numpy as np
import onnxruntime as ort
import pytest
import soundfile
import soxr
import transformers
from task_cases import case_of

from edge_harness.bench.ab.pairing import measure_pairs
from edge_harness.machine.resources import usable_cores

WHISPER, VOICE = "openai/whisper-tiny", "rhasspy/piper-voices/en_US-ljspeech-medium"

pytestmark = [pytest.mark.peers, pytest.mark.edge_benchmark]


def open_session(model, path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = model.route.settings.threads or usable_cores()
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"])


def plain_whisper(model, samples):
    """Return a function that transcribes English with the same two graphs, in this process."""
    encoder, decoder = (open_session(model, it) for it in model.program.loading.graphs.values())
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    rules = transformers.GenerationConfig.from_pretrained(WHISPER)
    crosses = [it.name for it in encoder.get_outputs()]
    pasts = {it.name: it.shape[2:] for it in decoder.get_inputs() if it.name.startswith("past")}
    special = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

    def transcribe(index):
        audio = soxr.resample(samples[index]["audio"], int(samples[index]["rate"]), 16000)
        features = processor(audio, sampling_rate=16000, return_tensors="np")["input_features"]
        feed = dict(zip(crosses, encoder.run(None, {"input_features": features}), strict=True))
        feed |= {name: np.zeros((1, 0, *shape), np.float32) for name, shape in pasts.items()}
        tokens, at = processor.tokenizer.convert_tokens_to_ids(special), 0
        while tokens[-1] != rules.eos_token_id:
            feed |= {"token": np.int32([[tokens[at]]]), "position": np.int32([[at]])}
            at += 1
            logits, *new = decoder.run(None, feed | {"mask": np.zeros((1, 1, 1, at), np.float32)})
            feed |= {it: np.hstack([feed[it], more]) for it, more in zip(pasts, new, strict=True)}
            if at == len(tokens):
                logits[..., rules.suppress_tokens] = -np.inf
                tokens.append(int(logits.argmax()))
        return processor.decode(tokens, skip_special_tokens=True).strip()

    for index, sample in enumerate(samples):
        assert transcribe(index) == model.task.present(model.answer(sample), model.model)
    return transcribe


def plain_voice(model, samples):
    """Return a function that runs the voice's own file. It gets the phonemes for free."""
    session = open_session(model, model.model.graph_paths["voice"])
    ids = [[it["ids"] for it in model.processor.steps("prepare", each)] for each in samples]
    scales = np.float32(
        [model.model.piper.inference[it] for it in ("noise_scale", "length_scale", "noise_w")]
    )

    def speak(index):
        feeds = (
            {"input": it[None], "input_lengths": [len(it)], "scales": scales} for it in ids[index]
        )
        return np.concatenate([session.run(None, it)[0].ravel() for it in feeds])

    return speak


@pytest.mark.parametrize("name", [WHISPER, VOICE])
async def test_speech_throughput(edge_route, edge_record, name):
    """Compare the audio per second, because a voice's own noise changes the audio's length."""
    if edge_route.name != "ort-cpu":
        pytest.skip("The comparison is defined for ort-cpu.")
    async with case_of(edge_route, model=name) as case:
        model, samples = await case.model(), case.timed_samples
        plain = (plain_whisper if name == WHISPER else plain_voice)(model, samples)

        def rate_of(answer):
            async def measure(number):
                index, started = number % len(samples), time.perf_counter()
                spoken = answer(index)
                audio = samples[index]["audio"] if name == WHISPER else spoken
                return {"audio_samples_s": len(audio) / (time.perf_counter() - started)}

            return measure

        sides = rate_of(plain), rate_of(lambda index: model.answer(samples[index]).get("audio"))
        metrics = {"audio_samples_s": "higher"}
        pairs = await measure_pairs(*sides, metrics, max_time=30, settle_s=0.1)
    edge_record(summary=pairs.describe("audio_samples_s"))
    edge_record.metric("ratio", [ratio := pairs.ratio(*metrics).value], unit="x", better="higher")
    assert ratio >= 0.95


@pytest.mark.parametrize(
    ("name", "dtype"), [(WHISPER, "float32"), (WHISPER, "a8w8"), (VOICE, "float32")]
)
async def test_speech_budget(edge_route, edge_record, name, dtype):
    async with case_of(edge_route, model=name, dtype=dtype) as case:
        if not case.plan.admitted:
            pytest.skip(case.plan.refusals[0].message)
        seen = await case.check_memory()
    ratio = seen.budget_bytes / seen.peak_bytes
    edge_record(seen, summary=f"{seen}, {ratio:.3f}x")
    assert 1 <= ratio <= 1.2


@pytest.fixture
def asterisk(tmp_path, edge_settings):
    """Return a folder of Asterisk's English sentences (CC BY-SA 3.0), from Debian's packages."""
    packages = ("asterisk-core-sounds-en", "asterisk-core-sounds-en-wav")
    subprocess.run(["apt-get", "-qq", "download", *packages], cwd=tmp_path, check=True)
    for package in tmp_path.glob("*.deb"):
        subprocess.run(["dpkg-deb", "-x", package, tmp_path], check=True)
    listing = gzip.decompress(next(tmp_path.rglob("core-sounds-en.txt.gz")).read_bytes()).decode()
    sounds = tmp_path / "usr/share/asterisk/sounds/en_US_f_Allison"
    lines = dict(re.findall(r"^([\w-]+): ((?:[A-Za-z,.'?-]+ +){4,}[A-Za-z.?!]+)$", listing, re.M))
    files = {sounds / f"{name}.wav": text for name, text in lines.items()}
    by_length = sorted(filter(lambda it: it.exists(), files), key=lambda it: -it.stat().st_size)
    (data := tmp_path / "data").mkdir()
    count = edge_settings.max_samples or len(by_length)
    for path in by_length[:: max(1, len(by_length) // count)][:count]:  # The longest is included.
        path.rename(data / path.name).with_suffix(".txt").write_text(files[path])
    return data


def plain_wer(folder):
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    said, heard = [], []
    for path in folder.glob("*.wav"):
        audio = soxr.resample(*soundfile.read(path, dtype="float32"), 16000)
        is_long = len(audio) > 30 * 16000
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        inputs = processor(audio, sampling_rate=16000, return_tensors="pt", **whole)
        (tokens,) = model.generate(**inputs, return_timestamps=is_long)
        heard.append(processor.decode(tokens, skip_special_tokens=True))
        said.append(path.with_suffix(".txt").read_text())
    plain = (
        [re.sub(r"\W+", " ", it.lower().replace("'", "")) for it in each] for each in (said, heard)
    )
    return jiwer.wer(*plain)


async def test_wer_equals_a_plain_scripts(edge_route, edge_record, asterisk):
    async with case_of(edge_route, model=WHISPER, data=asterisk) as case:
        seen = await case.check_accuracy()
    ours, plain = seen.metrics["wer"][0], plain_wer(asterisk)
    longest_s = max(soundfile.info(it).duration for it in asterisk.glob("*.wav"))
    summary = f"WER {ours:.5f} against {plain:.5f}, on recordings of up to {longest_s:.0f} s"
    edge_record(seen, summary=f"{summary}\n{seen}")
    assert ours == plain
