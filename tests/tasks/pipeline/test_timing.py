"""A request's metrics and the verdict of `ab`, from times that are given."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from edge_harness.tasks.pipeline.running.trace import StageTrace
from edge_harness.tasks.pipeline.timing import PipelineWorkload, chain_timings
from edge_harness.tasks.speech.audio import Audio

from ...support.commands import harness
from ...support.fake_server import FakeServer
from ...support.pipelines import write_pipeline


def test_a_stall_is_audio_that_comes_after_the_audio_before_it_has_run_out():
    arrivals = [(at, Audio(np.ones(2), 1)) for at in (1, 2.5, 4.9, 7.5, 8)]
    trace = StageTrace("speak", outputs=arrivals)
    timings = chain_timings(SimpleNamespace(arrivals=arrivals, traces=[trace]))

    assert timings == {"first_output_s": 1, "latency_s": 8, "rtf": 0.8, "stalls": 1}


@pytest.mark.parametrize(
    ("stage", "chain", "verdict", "notes"),
    [
        (0.5, 1, "unchanged", ['Stage "think" got faster, but the chain did not.']),
        (0.5, 1.5, "regressed", ['Stage "think" got faster, but the chain got slower.']),
        (0.5, 0.5, "improved", []),
        (2, 1, "unchanged", []),
    ],
)
def test_the_whole_chain_decides_ab(monkeypatch, stage, chain, verdict, notes):
    async def measure(workload, number):
        is_b = workload._pipeline.stages[0].route.settings.max_tokens == 2
        own, whole = (stage, chain) if is_b else (1, 1)
        return {"first_output_s": whole, "latency_s": whole, "think.busy_s": own}

    monkeypatch.setattr(PipelineWorkload, "measure", measure)
    monkeypatch.setattr("edge_harness.bench.ab.idling.Idler.rest", lambda _: asyncio.sleep(0))
    with FakeServer() as server:
        file = write_pipeline(think={"url": server.url, "max-tokens": 1})
        ran = harness("ab", "--pipeline", file, "--b", "think.max-tokens=2")

    assert (ran.json["verdict"], ran.json["notes"]) == (verdict, notes)
    assert ran.status == (3 if verdict == "regressed" else 0)
