"""The hint after a failed criterion, the time of each operator, and the report's charts."""

import re
import shlex
from pathlib import Path

import onnx
import pytest

from edge_harness.backends.ort.operators import read_time_profile
from edge_harness.models.graphs.work import NodeWork
from edge_harness.worker.wire.evidence import AssignedNode, Evidence, Kernel

from ...backends.ort.test_placement import QNN
from ...support.commands import harness
from ...support.diagnosing import diagnose, named, plant
from ...support.graphs import dense, layer_weights, place, write_graph

CPU, NPU = "CPUExecutionProvider", "QNNExecutionProvider"
HOSTILE = "<b>x</b> | \x1b[2J"


def test_a_failed_parity_leads_to_a_diagnosis_that_the_report_draws(monkeypatch):
    model = onnx.load(dense())
    model.graph.node[2].name = HOSTILE
    onnx.save(model, "dense.onnx")
    plant(monkeypatch, (HOSTILE, "negate"))
    accepted = harness("accept", "--model", "dense.onnx")
    (command,) = re.findall("To find the faulty node: (.*)", accepted.stderr)
    ran = harness(*shlex.split(command)[1:])
    assert (named(ran), "\x1b" in ran.stderr) == ([HOSTILE], False)

    headline = harness("report", "--output", "r.html", "--output", "r.md").json["headline"]
    page = Path("r.html").read_text("utf-8")
    assert headline == "0 of 1 route passes"  # The diagnosis is not a run of its own.
    assert re.search(r'class="fault" style="left:[\d.]+%;top:96\.\d%"', page)
    assert re.search(r"Time by operator.*<b>MatMul</b> .*on the cpu", page, re.DOTALL)
    assert "<b>x</b>" not in page + Path("r.md").read_text("utf-8")
    assert "Faulty nodes" in Path("r.md").read_text("utf-8")


def test_the_name_of_an_output_cannot_start_a_line():
    model = onnx.load(write_graph("g.onnx", "(float[4] x) => (float[4] y) { y = Neg(x) }"))
    model.graph.node[0].output[0] = model.graph.output[0].name = "y\nno fault"
    onnx.save(model, "g.onnx")
    assert "y\\nno fault: " in diagnose("g.onnx").stderr


def test_place_lists_the_slowest_operators_of_each_shape():
    text = "(float[n,512] x) => (float[n,512] y) { a = Neg(x) b = MatMul(a, w) y = Abs(b) }"
    weights = {"w": layer_weights(1)["w0"].repeat(32, 0).repeat(32, 1)}
    ran = place(write_graph("g.onnx", text, weights), "--dim", "n=1,256")

    assert [it["dims"] for it in ran.json["shapes"]] == [{"n": 1}, {"n": 256}]
    operators = ran.json["shapes"][1]["operators"]
    assert {(it["node"], it["op"], it["device"]) for it in operators} == {
        ("Neg_0", "Neg", "cpu"),
        ("MatMul_1", "MatMul", "cpu"),
        ("Abs_2", "Abs", "cpu"),
    }
    seconds = [it["seconds"] for it in operators]
    assert seconds == sorted(seconds, reverse=True)
    assert sum(it["share"] for it in operators) == pytest.approx(1)
    assert re.search(r"n=256 +100.0% +correct", ran.stderr)


def profile_of(*kernels):
    sizes = {"a": ((1, 8), 32), "c": ((1, 4), 16)}
    edges = [("first", "x", "a"), ("conv", "a", "b"), ("gone", "b", "c"), ("last", "c", "y")]
    work = [
        NodeWork(it, "Op", 0, inputs=(a,), outputs=(b,), input_sizes=sizes) for it, a, b in edges
    ]
    sides = {"first": CPU, "conv": NPU, "last": CPU}
    assigned = [AssignedNode(name, "Op", side) for name, side in sides.items()]
    return read_time_profile(QNN, Evidence(assigned), kernels, work)


def test_a_fused_event_is_named_as_one_and_its_crossings_have_no_time():
    fused = "QNNExecutionProvider_QNN_123_1_0", "QNN_123_1", NPU
    seen = profile_of(
        Kernel(*fused, 9, run=1), Kernel(*fused, 3, run=2), Kernel("last", "Op", CPU, 1)
    )

    assert [(it.op, it.device, it.seconds, it.share) for it in seen.operators] == [
        ("fused", "npu", 3, 0.75),
        ("Op", "cpu", 1, 0.25),
    ]
    assert "one fused event" in seen.note
    assert [(it.from_node, it.to_node, it.bytes, it.seconds) for it in seen.crossings] == [
        ("first", "conv", 32, None),
        ("conv", "last", 16, None),
    ]


def test_a_crossing_gets_the_time_of_its_own_copy():
    seen = profile_of(
        Kernel("Memcpy_token_1", "MemcpyToHost", NPU, 5, [[1, 4]]),
        Kernel("Memcpy", "MemcpyFromHost", NPU, 2, [[1, 8]]),
        Kernel("conv", "Conv", NPU, 1),
    )
    assert [(it.to_device, it.seconds) for it in seen.crossings] == [("npu", 2), ("cpu", 5)]
    assert seen.note is None
