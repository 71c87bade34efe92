"""The example pipeline against a plain script, and its memory over many requests."""

import asyncio
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai
import psutil
import pytest
from test_speech_costs import open_session, plain_whisper

from edge_harness.bench.ab.pairing import measure_pairs
from edge_harness.machine.processes import ProcessTree
from edge_harness.planning.ledger import LEDGER
from edge_harness.routes.resolve import resolve_named
from edge_harness.routes.table import load_config
from edge_harness.tasks.pipeline.route import with_pipeline
from edge_harness.tasks.pipeline.running.sentences import SentenceSplitter
from edge_harness.tasks.pipeline.running.trace import State
from edge_harness.tasks.task import case_on

EXAMPLE = Path(__file__).parents[1] / "examples" / "voice-assistant.toml"

pytestmark = [pytest.mark.peers, pytest.mark.edge_benchmark]


@asynccontextmanager
async def example(threads, changes):
    config = with_pipeline(load_config({"pipeline": EXAMPLE, "threads": threads}), changes)
    case = case_on(resolve_named(config, "pipeline"))
    try:
        yield case
    finally:
        await case.close()


def plain_writer(stage):
    """Return a function that streams the answer to a text from onnxruntime-genai's own loop."""
    engine, keys = stage.session, stage.table.keys
    config = genai.Config(str(Path(engine.loading.call.graph).parent))
    options = f'{{"intra_op_num_threads": {engine.plan.workload.threads}}}'
    config.overlay(f'{{"model": {{"decoder": {{"session_options": {options}}}}}}}')
    model = genai.Model(config)
    tokenizer = genai.Tokenizer(model)

    def write(text):
        chat = [{"role": "user", "content": keys["prompt"].replace("{input}", text)}]
        prompt, parameters = engine.tokenizer.encode(chat), genai.GeneratorParams(model)
        parameters.set_search_options(max_length=len(prompt) + keys["max_tokens"], do_sample=False)
        generator, decoder = genai.Generator(model, parameters), tokenizer.create_stream()
        generator.append_tokens(np.int32(prompt))
        while not generator.is_done():
            generator.generate_next_token()
            yield decoder.decode(int(generator.get_next_tokens()[0]))

    return write


def plain_speaker(voice, requests):
    """Return a function that speaks a sentence of these requests. It gets the phonemes for free."""
    session = open_session(voice, voice.program.loading.graphs["voice"])
    names = ("noise_scale", "length_scale", "noise_w")
    scales = np.float32([voice.model.piper.inference[it] for it in names])
    ids = {
        text: [it["ids"] for it in voice.processor.steps("prepare", voice.task.to_sample(text))]
        for request in requests
        for _, text in request.traces[1].outputs
    }

    def speak(text):
        feeds = (
            {"input": it[None], "input_lengths": [len(it)], "scales": scales} for it in ids[text]
        )
        return [session.run(None, feed)[0].ravel() for feed in feeds]

    return speak


def plain_chain(pipeline, requests):
    """Return a function that does a request's work in this process, with a thread for the voice."""
    listen, think, voice = pipeline.stages
    transcribe = plain_whisper(listen.session, [request.sample for request in requests])
    write, speak = plain_writer(think), plain_speaker(voice.session, requests)

    def answer(index):
        splitter = SentenceSplitter()
        with ThreadPoolExecutor(1) as speaker:
            texts = (it for token in write(transcribe(index)) for it in splitter.add(token))
            spoken = [speaker.submit(speak, sentence) for sentence in texts]
            spoken += [speaker.submit(speak, sentence) for sentence in splitter.finish()]
        return np.concatenate([audio for each in spoken for audio in each.result()])

    for index, request in enumerate(requests):  # Both sides must do the same work.
        np.testing.assert_allclose(answer(index), request.traces[-1].output.samples, atol=1e-3)
    return answer


async def test_pipeline_overhead(edge_settings, edge_record):
    """The plain script has only the CPU provider, so every stage runs on that."""
    async with example(edge_settings.threads, {"listen.route": "ort-cpu"}) as case:
        pipeline, samples = await case.model(), case.timed_samples[: edge_settings.max_samples]
        requests = [await (await pipeline.start(sample)).finish() for sample in samples]
        answer, processes = plain_chain(pipeline, requests), ProcessTree([os.getpid()])

        async def plain(index):
            answer(index)

        async def ours(index):
            await (await pipeline.start(samples[index])).finish()

        def timed(request):
            async def measure(number):
                processes.take_cpu_s()
                started = time.perf_counter()
                await request(number % len(samples))
                return {"latency_s": time.perf_counter() - started, "cpu_s": processes.take_cpu_s()}

            return measure

        metrics, count = {"latency_s": "lower", "cpu_s": "lower"}, edge_settings.runs or 60
        pairs = await measure_pairs(
            timed(plain), timed(ours), metrics, max_time=3600, max_pairs=count, warm_up=0
        )
    edge_record(summary="\n".join(map(pairs.describe, metrics)))
    edge_record.metric("ratio", [ratio := pairs.ratio("latency_s").value], unit="x", better="lower")
    assert ratio < 1.02


async def test_pipeline_endurance(edge_settings, edge_record):
    """Every third request is cancelled, at a random moment of a random stage's work."""
    chance, children, resident = random.Random(0), set(psutil.Process().children()), []
    async with example(edge_settings.threads, {"think.max-tokens": 4}) as case:
        pipeline, samples = await case.model(), case.timed_samples
        first = [await (await pipeline.start(sample)).finish() for sample in samples]
        processes, cancelled = ProcessTree([os.getpid()]), 0
        for number in range(200):
            earlier = first[number % len(first)]
            async with await pipeline.start(earlier.sample) as request:
                if number % 3 == 1:
                    await request.until_started(stage := chance.randrange(3))
                    share = chance.uniform(0, 0.5)
                    await asyncio.sleep(share * earlier.traces[stage].seconds(State.BUSY))
                    cancelled += not request.has_ended
                else:
                    await request.finish()
                    audio, expected = (it.traces[-1].output.samples for it in (request, earlier))
                    np.testing.assert_array_equal(audio, expected)
            if number % 20 == 19:
                resident.append(processes.resident_bytes(None))
    sizes = ", ".join(f"{it >> 20:,}" for it in resident)
    edge_record(summary=f"{cancelled} cancelled at work; MiB after each 20 requests: {sizes}")
    assert resident[-1] <= 1.02 * resident[1]
    assert set(psutil.Process().children()) <= children
    assert processes.living() == [psutil.Process()]
    assert not LEDGER.reservations
