"""What is read from a graph: the work of its nodes, and the precision that it computes in."""

import numpy as np
import onnx
import pytest

from edge_harness.models.graphs.formats import graph_format
from edge_harness.models.graphs.work import weigh_nodes

from ..support.graphs import looping, write_graph


@pytest.mark.parametrize(
    ("takes", "node", "multiply_adds"),
    [
        ("float[5,2,3] a, float[3,4] b", "MatMul(a, b)", 5 * 2 * 3 * 4),
        ("float[3,2] a, float[3,4] b", "Gemm<transA = 1>(a, b)", 2 * 3 * 4),
        ("float[1,4,8,8] a, float[6,2,3,3] b", "Conv<group = 2>(a, b)", 6 * 6 * 6 * 2 * 9),
        ("float[1,4,8,8] a, float[4,6,3,3] b", "ConvTranspose(a, b)", 4 * 8 * 8 * 6 * 9),
        ("float[5,2,3] a, float[3,4] b", 'Einsum<equation = "...ij,jk->...ik">(a, b)', 120),
        ("float[7,1,3] a, float[1,8,3] b, float[1,8,2] c", "LSTM<hidden_size = 2>(a, b, c)", 280),
        (
            "float[1,2,3,8] a, float[1,2,5,8] b, float[1,2,7,8] c",
            'Attention(a, b, b, "", c, c)',
            2 * (2 * 3 * 8) * (5 + 7),
        ),
        ("float[9] a", "Relu(a)", 0),
        ("float[n,3] a, float[3,4] b", "MatMul(a, b)", None),
        ("float[9] a", "vendor.Mystery(a)", None),
    ],
)
def test_multiply_adds(takes, node, multiply_adds):
    graph = write_graph("g.onnx", f"({takes}) => (float[] y) {{ y = {node} }}", opset=23)
    assert weigh_nodes(onnx.load(graph), {})[0].multiply_adds == multiply_adds


@pytest.mark.parametrize(
    ("op", "shape", "multiply_adds"),
    [
        ("Attention", "8,24", 4 * 8 * 24 + 2 * 4 * 8 * 4),
        ("MultiHeadAttention", "1,50,8", 2 * 4 * 8 * 50),
        ("MultiHeadAttention", "1,50,2,2,4", 2 * 4 * 8 * 50),
    ],
)
def test_attention_counts_its_projection_and_the_keys_length(op, shape, multiply_adds):
    body = f"y = com.microsoft.{op}(a, b)"
    graph = write_graph(
        "g.onnx", f"(float[1,4,8] a, float[{shape}] b) => (float[1,4,8] y) {{{body}}}"
    )
    assert weigh_nodes(onnx.load(graph), {})[0].multiply_adds == multiply_adds


@pytest.mark.parametrize(("calls", "multiply_adds"), [({"turn": 1000}, 1000 * 32 * 32), ({}, None)])
def test_a_loops_body_counts_as_often_as_it_was_seen_to_run(calls, multiply_adds):
    seen = {"widen": [[1, 32]], "turn": [[1, 32]]}
    work = {node.name: node for node in weigh_nodes(onnx.load(looping()), {}, seen, calls)}
    assert work["turn"].multiply_adds == multiply_adds


@pytest.mark.parametrize(
    ("quantise", "expected"),
    [
        ("q = QuantizeLinear(x, scale, zero16)", "a16w8"),
        ("z = Constant<value = uint16 {0}>() q = QuantizeLinear(x, scale, z)", "a16w8"),
        ("q = QuantizeLinear<output_dtype = 4>(x, scale)", "a16w8"),
        ("q = QuantizeLinear(x, scale)", "a8w8"),
    ],
)
def test_the_width_of_activations_is_found_however_it_is_written(quantise, expected):
    body = f"{quantise} d = DequantizeLinear(q, scale) v = DequantizeLinear(w, scale)"
    text = f"(float[1,4] x) => (float[1,4] y) {{ {body} y = MatMul(d, v) }}"
    weights = {"scale": np.float32(1), "zero16": np.uint16(0), "w": np.ones((4, 4), np.int8)}
    assert graph_format(onnx.load(write_graph("g.onnx", text, weights, opset=21))) == expected
