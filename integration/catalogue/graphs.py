"""Faults in converting or quantising a vision model. Each one edits a small CNN's graph."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import quantization

from tests.support.graphs import write_graph

from .entries import faults_of

fault = faults_of("graph")
TEXT = """(float[8,3,16,16] image) => (float[8,10] classes, float[8,4] boxes) {
    centred = Sub(image, mean)
    first = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(centred, filters, bias)
    active = Relu(first)
    second = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(active, more_filters)
    features = Relu(second)
    flat = Flatten(features)
    classes = MatMul(flat, head)
    boxes = MatMul(flat, box_head) }"""
SHAPES = {"filters": (8, 3, 3, 3), "bias": (8,), "more_filters": (16, 8, 3, 3), "head": (256, 10)}


class Network:
    def __init__(self):
        random = np.random.default_rng(0)
        self.text, self.quantise = TEXT, None
        self.weights = {name: random.normal(0, 0.2, shape) for name, shape in SHAPES.items()}
        self.weights["box_head"] = random.normal(0, 50, (256, 4))
        self.weights["mean"] = np.reshape([0.485, 0.456, 0.406], (1, 3, 1, 1))
        self.image = random.random((8, 3, 16, 16), np.float32)

    def edit(self, old, new):
        assert old in self.text
        self.text = self.text.replace(old, new, 1)

    def save(self, path):
        write_graph(path, self.text, {name: np.float32(it) for name, it in self.weights.items()})
        if self.quantise:
            self.quantise(Path(path))
        return path

    def in_int8(self, calibration_scale=1.0, change=None):
        """Quantise with ONNX Runtime's own tool. `change` then edits the stored tensors."""

        class Samples:
            feeds = iter([{"image": self.image * np.float32(calibration_scale)}])

            def get_next(self):
                return next(self.feeds, None)

        def quantise(path):
            unsigned = quantization.QuantType.QUInt8
            options = {"per_channel": True, "activation_type": unsigned, "weight_type": unsigned}
            quantization.quantize_static(path, path, Samples(), **options)
            model = onnx.load(path)
            stored = {it.name: numpy_helper.to_array(it).copy() for it in model.graph.initializer}
            if change:
                change(stored)
            for tensor in model.graph.initializer:
                tensor.CopyFrom(numpy_helper.from_array(stored[tensor.name], tensor.name))
            onnx.save(model, path)

        self.quantise = quantise


# float32


def channels_reordered_on_both_sides(network):
    order, weights = np.random.default_rng(1).permutation(8), network.weights
    weights |= {name: weights[name][order] for name in ("filters", "bias")}
    weights["more_filters"] = weights["more_filters"][:, order]


@fault(channels_reordered_on_both_sides)
def bgr_in_place_of_rgb(network):
    network.weights["filters"] = network.weights["filters"][:, ::-1]


@fault(channels_reordered_on_both_sides)
def a_missing_mean_subtraction(network):
    network.weights["mean"] *= 0


@fault(channels_reordered_on_both_sides)
def padding_on_the_other_side(network):
    network.edit("pads = [1, 1, 1, 1]", "pads = [0, 0, 2, 2]")


@fault(channels_reordered_on_both_sides)
def two_swapped_classes(network):
    network.weights["head"][:, [3, 4]] = network.weights["head"][:, [4, 3]]


@fault(channels_reordered_on_both_sides)
def channels_last_before_the_flatten(network):
    network.edit(
        "flat = Flatten(features)",
        "last = Transpose<perm = [0, 2, 3, 1]>(features) flat = Flatten(last)",
    )


def values_clamped_to_float16(network, scale=16):
    """Clamp a scaled intermediate tensor to float16's range, as a saturating accelerator does."""
    clamped = "wide = MatMul(flat, box_head) up = Mul(wide, scale) kept = Clip(up, low, high)"
    network.edit("boxes = MatMul(flat, box_head)", f"{clamped} boxes = Div(kept, scale)")
    network.weights |= {"scale": scale, "low": -65504, "high": 65504}


@fault(values_clamped_to_float16)
def float16_overflow_inside_the_graph(network):
    values_clamped_to_float16(network, scale=128)


# int8


def honest_int8(network):
    network.in_int8()


@fault(honest_int8)
def int8_filters_rolled_by_one(network):
    name = "more_filters_quantized"
    network.in_int8(change=lambda stored: stored.update({name: np.roll(stored[name], 1, 0)}))


@fault(honest_int8)
def an_int8_channel_with_another_channels_scale(network):
    name = "filters_scale"
    network.in_int8(change=lambda stored: stored.update({name: stored[name][::-1]}))


@fault(honest_int8)
def an_int8_class_that_is_always_zero(network):
    network.in_int8(change=lambda stored: stored["head_scale"].__setitem__(7, 1e-9))


@fault(honest_int8)
def an_int8_bias_that_was_dropped(network):
    network.in_int8(change=lambda stored: stored["bias_quantized"].fill(0))
