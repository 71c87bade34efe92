"""A real Windows CPython as the worker, under Wine."""

import time

import numpy as np
import pytest

from edge_harness import WorkerError, open_engine, open_graph
from edge_harness.planning.ledger import LEDGER
from tests.support.graphs import dense, layer_weights, place, write_graph


@pytest.fixture(autouse=True)
def windows_workers(wine, monkeypatch):
    monkeypatch.setenv("EDGE_HARNESS_WINDOWS_LAUNCHER", "wine")
    for route in ("ORT_CPU", "ORT_DML"):
        monkeypatch.setenv(f"EDGE_HARNESS_PYTHON_{route}", str(wine))


@pytest.mark.parametrize(
    ("path", "named"),
    [("模型 é/グラフ 1.onnx", True), ("模型 é/m.onnx", True), ("模型 é/m.onnx", False)],
)
async def test_a_graph_under_a_non_ascii_path_gives_the_right_outputs(path, named):
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    async with open_graph(dense(path, named=named, **external), route="ort-cpu") as graph:
        worker, outputs = graph.link.worker, graph.run()
        assert (graph.placement.fraction, graph.link.transport) == (1, "shared memory")
        assert (await worker.memory()).reported_peak_bytes > 10 << 20

    expected = graph.inputs["t0"]
    for weights in layer_weights(4).values():
        expected = np.tanh(expected @ weights)
    np.testing.assert_allclose(outputs["t4"], expected, atol=1e-5)
    assert worker.route.python.is_foreign
    assert (worker.is_gone, graph.link.buffer.exists()) == (True, False)


async def test_a_windows_worker_generates_the_same_tokens(tiny_model, monkeypatch):
    async def tokens():
        async with open_engine(route="ort-cpu", model=tiny_model) as engine:
            stream = await engine.submit("Hello", max_tokens=16, ignore_eos=True)
            return (await stream.finish()).token_ids

    on_windows = await tokens()
    monkeypatch.delenv("EDGE_HARNESS_PYTHON_ORT_CPU")
    assert len(on_windows) == 16
    assert on_windows == await tokens()


async def test_a_stuck_worker_is_killed_under_wine():
    text = """(int64 turns) => (float y) {
        start = Constant<value = float {1}>()
        y = Loop<body = turn (int64 i, bool go, float a) => (bool on, float b) {
            on = Identity(go)  b = Neg(a) }>(turns, "", start) }"""
    loop = write_graph("loop.onnx", text)
    async with open_graph(loop, route="ort-cpu", call_timeout=5, close_timeout=60) as graph:
        with pytest.raises(WorkerError, match="--call-timeout"):
            graph.run({"turns": np.int64(1 << 60)})
        stuck_at = time.monotonic()

    assert time.monotonic() - stuck_at < graph.route.settings.close_timeout
    assert (graph.link.worker.is_gone, graph.link.buffer.exists()) == (True, False)
    assert not LEDGER.reservations


@pytest.mark.parametrize("options", [[], ["--allow-emulated"]])
def test_directml_without_an_adapter_is_refused(options):
    ran = place(dense(), *options, route="ort-dml")
    assert (ran.status, ran.json["admitted"], ran.json["timing"]) == (2, False, None)
    assert "DmlExecutionProvider finds no device" in ran.json["refusals"][0]["message"]
