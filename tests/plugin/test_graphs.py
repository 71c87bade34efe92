"""The `edge_graph` fixture, in a user's own repository."""

from pathlib import Path

import numpy as np

from ..support.commands import read_history, run_pytest
from ..support.graphs import dense, two_outputs

SOURCE = """
async def test_right(edge_graph):
    graph = await edge_graph("dense.onnx", dim={"batch": 3}, runs=1)
    assert graph.run()["t4"].shape == (3, 16)

async def test_wrong(edge_graph):
    await edge_graph("wrong.onnx", inputs="x.npz", reference="two-outputs.onnx", runs=1)

async def test_elsewhere(edge_graph):
    await edge_graph("two-outputs.onnx", device="npu")
"""


def test_a_graph_is_placed_checked_and_recorded():
    dense(batch="batch")
    two_outputs()
    np.savez("x.npz", x=np.ones((1, 16), np.float32))
    two_outputs("wrong.onnx", small=-1e-4)
    Path("test_mine.py").write_text(SOURCE)
    ran = run_pytest()

    assert (ran.status, ran.last_line) == (1, "ort-cpu: FAIL")
    right, wrong, elsewhere, closing = read_history()
    assert (right["model"], wrong["model"]) == ("dense.onnx", "wrong.onnx")
    assert right["evidence"]["case_model"] == closing["model"] != right["model"]
    assert (right["outcome"], wrong["outcome"]) == ("passed", "failed")
    assert right["evidence"]["graphs"][0]["placement"]["fraction"] == 1
    assert "scores: -6.0 dB" in wrong["reason"]
    assert (elsewhere["outcome"], '"device"' in elsewhere["reason"]) == ("failed", True)
