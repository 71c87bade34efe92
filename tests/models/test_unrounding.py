"""Each form that ONNX Runtime's quantisers write equals its float source once it is unrounded."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from edge_harness.models.graphs.formats import graph_format
from edge_harness.models.graphs.quantised.clips import FloatClips
from edge_harness.models.graphs.quantised.unrounding import Unrounder
from edge_harness.models.graphs.quantised.weights import FloatWeights
from edge_harness.models.graphs.variants import constants_of

from ..support.graphs import write_graph

RANDOM = np.random.default_rng(0)
SHAPES = {"filters": (8, 3, 3, 3), "bias": (8,), "w": (32, 64), "v": (16, 64), "shift": (16,)}
WEIGHTS = {name: np.float32(RANDOM.normal(0, 0.3, shape)) for name, shape in SHAPES.items()}
INPUTS = {"x": np.float32(RANDOM.normal(size=(4, 3, 4, 4)))}
TEXT = """(float[4,3,4,4] x) => (float[4,16] y) {
    c = Conv(x, filters, bias)  r = Relu(c)  f = Flatten(r)  m = MatMul(f, w)  a = Add(m, m)
    y = Gemm<transB = 1>(a, v, shift) }"""


def static(**options):
    def quantise(source, target):
        batches = iter([INPUTS, None])
        reader = SimpleNamespace(get_next=lambda: next(batches))
        uint8 = quantization.QuantType.QUInt8
        quantization.quantize_static(source, target, reader, activation_type=uint8, **options)

    return quantise


def four_bits(source, target):
    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=16, is_symmetric=False)
    quantiser.process()
    onnx.save(quantiser.model.model, target)


def run(model):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, INPUTS)[0]


@pytest.mark.parametrize(
    ("quantise", "precision"),
    [
        (static(per_channel=True), "a8w8"),
        (static(extra_options={"AddQDQPairToWeight": True}), "a8w8"),
        (static(quant_format=quantization.QuantFormat.QOperator, per_channel=True), "a8w8"),
        (quantization.quantize_dynamic, "a8w8"),
        (four_bits, "int4"),
    ],
    ids=["QDQ", "float weights", "QOperator", "dynamic", "MatMulNBits"],
)
def test_an_unrounded_graph_equals_its_source(quantise, precision):
    source = onnx.load(write_graph("float.onnx", TEXT, WEIGHTS))
    quantise("float.onnx", "quantised.onnx")
    model, weights = onnx.load("quantised.onnx"), FloatWeights(constants_of(source).values())
    assert graph_format(model) == precision
    assert run(model) != pytest.approx(run(source), abs=1e-3)

    Unrounder(model, weights, FloatClips(source)).rewrite()
    assert weights.unmatched == []
    assert run(model) == pytest.approx(run(source), abs=1e-3)
