"""A user's tests. The tests around them check what these leave in the history."""

from dataclasses import dataclass

import pytest

from edge_harness import GraphSession, TextEngine, Unverified


@dataclass
class Seen:
    colour: str


def test_route(edge_route, edge_settings):
    assert (edge_route.name, edge_route.emulated) == ("ort-cpu", False)
    assert (edge_settings.max_tokens, edge_settings.max_num_batched_tokens) == (64, 256)


def test_plan(edge_plan, edge_trial):
    assert (edge_plan.admitted, list(edge_plan.refusals)) == (True, [])
    assert edge_plan.dtype == "float32"
    assert edge_plan.budget.peak_bytes == edge_plan.to_json()["budget"]["peak_bytes"] > 0


async def test_engine(edge_engine):
    assert isinstance(edge_engine, TextEngine)
    stream = await (await edge_engine.submit("Hello", max_tokens=3, ignore_eos=True)).finish()
    assert len(stream.token_ids) == 3


async def test_graph(edge_graph):
    graph = await edge_graph("dense.onnx", dim={"batch": 2}, min_placement=0.9, runs=2)
    assert isinstance(graph, GraphSession)
    assert graph.run()["t4"].shape == (2, 16)


def test_record(edge_record):
    edge_record(Seen("red"), summary="all seen")
    edge_record({"shape": "round"}, size=3)
    edge_record.params["size"] = "small"
    edge_record.metric("wait_s", [1, 2, 3], unit="s", better="lower", definition="ours")


def test_unverified(edge_route):
    raise Unverified("not seen")


def test_fails(edge_route):
    pytest.fail("wrong")


def test_breaks(edge_route):
    raise KeyError("broken")


def test_window(benchmark, edge_window):
    benchmark.pedantic(sum, ([1, 2],), rounds=3)


async def test_cell(edge_window, edge_cell, edge_engine):
    prompt = [1] * (edge_cell.context_tokens + edge_cell.prompt_tokens)
    stream = await edge_engine.submit(prompt, max_tokens=edge_cell.gen_tokens, ignore_eos=True)
    assert (len((await stream.finish()).token_ids), edge_cell.concurrency) == (4, 2)


class TestMarked:
    @pytest.mark.edge_benchmark(tolerates=["thermal"])
    def test_speed(self, edge_record):
        edge_record.metric("speed", [1.0], unit="tok/s", better="higher")
