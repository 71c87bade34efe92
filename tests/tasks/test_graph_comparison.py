"""Graphs that one ratio misjudges: with noise, ties, padding, rounding or several shapes."""

from pathlib import Path

import numpy as np
import pytest

from edge_harness import open_graph
from edge_harness.errors import BadInput
from edge_harness.models.graphs.graph_file import GraphFile
from edge_harness.models.graphs.options import GraphOptions
from edge_harness.planning.ledger import LEDGER

from ..support.commands import harness
from ..support.graphs import dense, place, write_graph

RANDOM = np.random.default_rng(0)
FIRST, SECOND = RANDOM.normal(0, 0.2, (2, 32, 32)).astype(np.float32)
STEP = np.float32(np.abs([FIRST, SECOND]).max() / 127)
LAYER = "(float[16,32] x) => (float[16,32] y)"


def verdicts(ran):
    return {output["name"]: output["ok"] for output in ran.json["outputs"]}


def float_mlp(first=FIRST, second=SECOND):
    body = "m = MatMul(x, a) h = Relu(m) y = MatMul(h, b)"
    return write_graph("float.onnx", f"{LAYER} {{ {body} }}", {"a": first, "b": second})


def int8_mlp(first=FIRST, second=SECOND, scale=0.03):
    """Write `float_mlp` as a quantiser would, with the Relu left to the range of uint8."""
    body = """qx = QuantizeLinear(x, s, mid)  dx = DequantizeLinear(qx, s, mid)
        da = DequantizeLinear(a, step)  m = MatMul(dx, da)
        qh = QuantizeLinear(m, hs, zero)  h = DequantizeLinear(qh, hs, zero)
        db = DequantizeLinear(b, step)  y = MatMul(h, db)"""
    weights = {"a": np.int8(np.rint(first / STEP)), "b": np.int8(np.rint(second / STEP))}
    weights |= {"s": np.float32(0.03), "hs": np.float32(scale), "step": STEP}
    weights |= {"mid": np.uint8(128), "zero": np.uint8(0)}
    return write_graph("int8.onnx", f"{LAYER} {{ {body} }}", weights)


@pytest.mark.parametrize(
    ("changes", "ok"),
    [
        ({}, True),
        ({"second": SECOND * (np.arange(32) != 5)[:, None]}, False),
        ({"first": SECOND, "second": FIRST}, False),
        ({"scale": 100}, None),
    ],
    ids=["honest", "one filter lost", "layers swapped", "a scale that erases everything"],
)
def test_rounding_is_told_from_damage(changes, ok):
    ran = place(int8_mlp(**changes), "--reference", float_mlp())
    assert (verdicts(ran), ran.status) == ({"y": ok}, 0 if ok else 3), ran.json["outputs"]
    assert ran.json["graph"]["format"] == "onnx:a8w8"


def test_weights_that_were_rescaled_before_rounding_pass():
    ran = place(int8_mlp(), "--reference", float_mlp(FIRST * 2, SECOND / 2))
    assert ran.status == 0, ran.json["outputs"]


@pytest.mark.parametrize(("gain", "status"), [(1, 0), (1.25, 3)])
def test_a_stray_quantiser_does_not_make_a_graph_8_bit(gain, status):
    body = """q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        m = MatMul(d, a) h = Relu(m) y = MatMul(h, b)"""
    weights = {"a": FIRST, "b": SECOND * gain, "s": np.float32(0.04), "z": np.int8(0)}
    graph = write_graph("stray.onnx", f"{LAYER} {{ {body} }}", weights)
    ran = place(graph, "--reference", float_mlp())
    assert (ran.json["graph"]["format"], ran.status) == ("onnx:fp32", status)


def test_both_sides_get_the_same_noise():
    def noisy(path, scale):
        body = f"""n = RandomNormalLike<scale = {scale}>(x) y = Add(x, n)
            u = RandomUniform<shape = [4]>()"""
        return write_graph(path, f"(float[3,9] x) => (float[3,9] y, float[4] u) {{ {body} }}")

    assert place(noisy("a.onnx", 0.5)).status == 0
    other = place("a.onnx", "--reference", noisy("b.onnx", 0.6))
    assert verdicts(other) == {"y": False, "u": True}


def test_ties_may_come_in_any_order():
    def top(path, tied, distinct):
        body = """a = Add(x, tied) va, ties = TopK(a, k)
            b = Add(x, distinct) vb, others = TopK(b, k)"""
        text = f"(float[1,4] x) => (int64[1,2] ties, int64[1,2] others) {{ {body} }}"
        weights = {"tied": np.float32(tied), "distinct": np.float32(distinct), "k": np.int64([2])}
        return write_graph(path, text, weights)

    np.savez("x.npz", x=np.float32([[1, 5, 5, 2]]))
    graph = top("a.onnx", [0, 0, 1e-6, 0], [0, 0, 0, 9])
    ran = place(graph, "--inputs", "x.npz", "--reference", top("b.onnx", 0, 0))
    assert verdicts(ran) == {"ties": True, "others": False}
    assert ran.json["outputs"][0]["max_abs_error"] == 1


def test_only_padded_positions_are_left_out():
    def encoder(path, error):
        text = """(float[2,3,4] x, int64[2,3] attention_mask) => (float[2,3,4] a, float[2,3,4] b)
            { a = Add(x, padded) b = Add(x, real) }"""
        padded, real = np.zeros((2, 2, 3, 1), np.float32)
        padded[1, 2] = real[0, 2] = error
        return write_graph(path, text, {"padded": padded, "real": real})

    np.savez("x.npz", x=np.ones((2, 3, 4), np.float32), attention_mask=[[1, 1, 1], [1, 1, 0]])
    ran = place(encoder("a.onnx", 9), "--inputs", "x.npz", "--reference", encoder("b.onnx", 0))
    assert verdicts(ran) == {"a": True, "b": False}


def test_a_constant_graph_has_nothing_to_run():
    text = "(float[2] x) => (float[2] y) { y = Add(c, c) }"
    ran = place(write_graph("constant.onnx", text, {"c": np.float32([1, 2])}))
    (refusal,) = ran.json["refusals"]
    assert (ran.status, "nothing to run" in refusal["message"]) == (2, True)
    assert "Update" not in refusal["remedy"]


def test_a_precompiled_graphs_digest_covers_its_binary():
    node = 'y = com.microsoft.EPContext<embed_mode = 0, ep_cache_context = "g.bin">(x)'
    graph, digests = write_graph("g.onnx", f"{LAYER} {{ {node} }}"), []
    for code in (b"a", b"b", b"a"):
        Path("g.bin").write_bytes(code)
        digests.append(GraphFile(graph, GraphOptions()).identity.digest)
    assert digests[0] == digests[2] != digests[1]


def wrong_in_a_batch():
    """Write a graph that mixes the rows of a batch, and return it with its reference."""
    text = "(float[batch,4] x) => (float[batch,4] y) {{ {} }}"
    mixed = text.format("m = ReduceMax(x, axis) y = Max(x, m)")
    graph = write_graph("mixed.onnx", mixed, {"axis": np.int64([0])})
    return graph, write_graph("right.onnx", text.format("y = Max(x, x)"))


def test_place_runs_every_shape():
    graph, reference = wrong_in_a_batch()
    ran = place(graph, "--reference", reference, "--dim", "batch=4", "--dim", "batch=1")
    shapes = [(it["dims"], it["outputs"][0]["ok"]) for it in ran.json["shapes"]]
    assert shapes == [({"batch": 4}, False), ({"batch": 1}, True)]
    assert (ran.status, verdicts(ran)) == (3, {"y": False})


def test_accept_runs_every_shape():
    graph, reference = wrong_in_a_batch()
    ran = harness("accept", "--model", graph, "--reference", reference, "--dim", "batch=1,4")
    reason = ran.records["parity"]["reason"]
    assert (ran.status, "batch=4" in reason, "batch=1" in reason) == (3, True, False)


def test_bench_takes_the_inputs_and_one_size_of_a_graph():
    np.savez("x.npz", t0=np.ones((3, 16), np.float32))
    bench = ("bench", "--benchmarks", "graph", "--graph", dense(batch="n"))
    ran = harness(*bench, "--inputs", "x.npz", "--dim", "n=3", "--runs", 1)
    assert ran.status == 0, ran.stdout
    assert ran.records["graph_latency"]["params"]["dim_n"] == 3
    several = harness(*bench, "--dim", "n=1,3")
    assert (several.status, several.json["error"]["code"]) == (2, "bad_input")


async def test_an_open_graph_reads_a_file_of_inputs_and_reserves_what_it_uses():
    table = FIRST[:3, :16]
    graph = write_graph("g.onnx", "(float[n,16] x) => (float[n,16] y) { y = Neg(x) }")
    np.savez("x.npz", x=table)
    Path("edge-harness.toml").write_text("routes.ort-cpu.runtime-reserve = '1GiB'")
    async with open_graph(graph, "x.npz", route="ort-cpu") as session:
        assert (session.run()["y"] == -table).all()
        (reservation,) = LEDGER.reservations
        (reserved,), (used,) = reservation.pools.values(), reservation.reported.values()
        assert used <= reserved < 1.2 * used
    with pytest.raises(BadInput, match="several sizes"):
        await open_graph(graph, route="ort-cpu", dim={"n": [1, 2]}).__aenter__()
