"""Pipelines of the tiny models, on real workers."""

import asyncio
from pathlib import Path

import psutil
import pytest
import soundfile

from edge_harness.backends.ort.backend import OrtBackend
from edge_harness.errors import BadInput, Refused, WorkerError
from edge_harness.machine.processes import ProcessTree
from edge_harness.planning.ledger import LEDGER, memory_refusal
from edge_harness.tasks.pipeline.running.trace import State

from ...support.commands import harness, read_history, run_pytest
from ...support.fake_server import FakeServer
from ...support.pipelines import open_pipeline, talker, write_pipeline
from ...support.voices import voice

__all__ = ["talker", "voice"]


def processes_of(pipeline):
    return ProcessTree(pid for stage in pipeline.stages for pid in stage.session.process_ids())


def test_an_honest_chain_passes_every_criterion(talker):
    ran = harness("accept", "--pipeline", talker(prompt="Answer: {input}"), "--cancel-timeout", 30)

    assert ran.json["verdicts"] == {"pipeline": "PASS"}, ran.stderr
    assert ran.json["cases"][0]["task"] == "pipeline"
    evidence = {name: record["evidence"] for name, record in ran.records.items()}
    assert evidence["prompts"]["slow_consumer"]["held"] == ["think", "speak"]
    for stages in (
        evidence["cancellation"]["stop_s"],
        *(evidence[it]["stages"] for it in ("parity", "placement", "memory")),
    ):
        assert list(stages) == ["think", "speak"]
    peaks = [it["peak_bytes"] for it in evidence["memory"]["stages"].values()]
    assert evidence["memory"]["peak_bytes"] == sum(peaks)
    assert not LEDGER.reservations


def test_run_saves_the_audio_of_each_sentence(voice):
    file = write_pipeline(speak={"model": voice, "prompt": "I see {input}. That is all."})
    ran = harness("run", "--pipeline", file, "--input", "a cat", "--output", "chain.wav")
    harness("run", "--model", voice, "--input", "I see a cat. That is all.", "--output", "own.wav")

    assert Path("chain.wav").read_bytes() == Path("own.wav").read_bytes()
    assert ran.json["answer"]["seconds"] == soundfile.info("chain.wav").duration
    assert 0 < ran.json["first_output_s"] <= ran.json["latency_s"]


async def test_a_stage_gets_the_output_before_it_in_its_prompt(tiny_model):
    first = {"model": tiny_model, "system": "Be brief.", "max-tokens": 12}
    second = {"model": tiny_model, "prompt": "{input} and {braces}", "chat": False}
    async with open_pipeline(write_pipeline(first=first, second=second)) as pipeline:
        one, two = (stage.session for stage in pipeline.stages)
        chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
        expected = await two(f"{(await one(chat)).strip()} and {{braces}}")

        assert await asyncio.gather(pipeline("Hello"), pipeline("Hello")) == [expected] * 2
        with pytest.raises(BadInput, match=r'Stage "first": A prompt of \d+ tokens'):
            await pipeline("long " * 1000)
        abandoned = await pipeline.start(pipeline.stages[0].to_sample("Bye"), at_length=True)
        assert await pipeline("Hello") == expected
        with pytest.raises(BadInput, match="A later request ended this stream"):
            await anext(abandoned)


async def test_cancelled_requests_leave_nothing_and_a_dead_stage_ends_all(talker):
    async with open_pipeline(talker(max_tokens=16), cancel_timeout=30) as pipeline:
        processes, tasks = processes_of(pipeline), asyncio.all_tasks()
        expected = (await pipeline("Hello")).samples.tobytes()
        for number in range(12):
            async with await pipeline.start(pipeline.stages[0].to_sample("Bye"), True) as request:
                await request.until_started(number % 2)
                assert request.traces[0].calls  # So a cancel reaches the runtime.
                await asyncio.sleep(number % 3 / 1000)
            assert [piece async for piece in request] == []
            assert (await pipeline("Hello")).samples.tobytes() == expected
        assert asyncio.all_tasks() == tasks

        request = await pipeline.start(pipeline.stages[0].to_sample("Bye"), at_length=True)
        await anext(request)
        assert request.traces[0].state is not State.DONE  # The audio precedes the text's end.
        psutil.Process(pipeline.stages[1].session.program.worker.pid).kill()
        with pytest.raises(WorkerError, match='Stage "speak": speaker: the worker was killed'):
            await request.finish()
        assert not processes.living()
        assert not LEDGER.reservations
        with pytest.raises(WorkerError, match="has been shut down"):
            await pipeline("Hello")


async def test_a_stage_that_does_not_load_leaves_none_loaded(talker):
    children = set(psutil.Process().children())
    file = Path(talker())
    next(Path("voices").glob("*.onnx")).write_bytes(b"")
    with pytest.raises(Refused, match='Stage "speak"'):
        async with open_pipeline(file):
            pass

    assert not LEDGER.reservations
    assert set(psutil.Process().children()) <= children


async def test_an_export_that_needs_the_other_stages_memory_is_made_first(tiny_model, monkeypatch):
    async def open_text(backend, plan):
        if plan.route.settings.max_tokens == 7 and not exported:
            if LEDGER.reservations:
                raise Refused(memory_refusal("Exporting", "host_ram", 2, 1))
            exported.append(plan)
        return await original(backend, plan)

    original, exported = OrtBackend.open_text, []
    monkeypatch.setattr(OrtBackend, "open_text", open_text)
    file = write_pipeline(first={"model": tiny_model, "max-tokens": 7}, second=tiny_model)
    async with open_pipeline(file) as pipeline:
        assert (await (await pipeline.submit("Hello")).finish()).traces[0].output
        assert len(LEDGER.reservations) == 2


def test_bench_times_each_stage_and_the_report_draws_a_request(talker):
    file = talker(max_tokens=32)
    ran = harness("bench", "--pipeline", file, "--runs", 3, "--limit", "first_output_s<0")

    record = ran.records["pipeline"]
    assert (ran.status, record["params"]["task"]) == (3, "pipeline")
    values = {name: metric["values"] for name, metric in record["metrics"].items()}
    assert {name: len(it) for name, it in values.items()} == dict.fromkeys(
        ("first_output_s", "latency_s", "rtf", "stalls"), 3
    )
    think, speak = record["evidence"]["stages"]
    assert (think["name"], speak["name"]) == ("think", "speak")
    assert min(think["slowdown"], speak["slowdown"], speak["waiting_s"]) > 0
    timeline = record["evidence"]["timeline"]
    assert timeline["latency_s"] == sorted(values["latency_s"])[1]
    assert timeline["stages"][0]["outputs"][0] <= timeline["stages"][1]["busy"][0][0]

    for name, words in (
        ("report.html", '<i class="playing"'),
        ("report.md", "| speak | speaker |"),
    ):
        assert harness("report", "--output", name).status == 0
        assert words in Path(name).read_text(encoding="utf-8")


def test_ab_changes_one_stage_and_compares_the_whole_chain():
    with FakeServer() as server:
        file = write_pipeline(**{"my-stage": {"url": server.url, "max-tokens": 2}})
        sides = ("--a", "my-stage.chat=false", "--b", "my-stage.max-tokens=3")
        ran = harness("ab", "--pipeline", file, *sides, "--max-time", 0.01, "--warmup-runs", 0)

    metrics = [it["metric"] for it in ran.json["comparisons"] if it["ratio"]]
    assert metrics == ["first_output_s", "latency_s", "my-stage.busy_s"]
    assert ran.json["outputs"]["agree"] is False


def test_a_users_test_gets_the_pipeline_as_edge_model(voice):
    Path("test_mine.py").write_text(
        "async def test_speaks(edge_model):\n"
        "    pieces = [it async for it in edge_model.stream('One. Two.')]\n"
        "    assert len(pieces) == 2\n"
        "    assert (await edge_model('One. Two.')).seconds > pieces[0].seconds\n"
        "    assert await edge_model('...') is None\n"
    )
    ran = run_pytest("-q", f"--edge-pipeline={write_pipeline(speak=voice)}", "test_mine.py")

    assert ran.status == 0, ran.stdout
    assert read_history()[0]["route"] == "pipeline"
