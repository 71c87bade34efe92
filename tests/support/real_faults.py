"""Choose a fault for a real graph at random, plant it, and ask `diagnose` to name it."""

import os
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

from .diagnosing import diagnose, faulty_provider
from .planting import change_constant, distort, rename_everything

_COMPUTING = {"Conv", "MatMul", "Gemm", "Add", "Sub", "Mul", "Div", "Relu", "Erf", "Softmax"}
_COMPUTING |= {"LayerNormalization", "MaxPool", "Gelu"}
_OF_A_KERNEL = ("scale", "negate", "saturate", "reverse")
_OF_WEIGHTS = {
    "rolled": lambda it: np.roll(it, 1, axis=0),
    "a tenth lost": lambda it: it * (np.random.default_rng(0).random(it.shape) > 0.1),
    "halved": lambda it: it / 2,
}


@dataclass(frozen=True)
class RealGraph:
    path: Path
    source: Path
    """The float32 graph, which may be the same file."""
    inputs: Path


def computing_nodes(model):
    """Return the nodes that compute floats from the graph's data, and not from its shapes."""
    varying, names = {it.name for it in model.graph.input if "mask" not in it.name}, []
    for node in model.graph.node:
        if node.op_type != "Shape" and varying.intersection(node.input):
            varying.update(node.output)
            is_scale = "scales_mul" in node.name
            names += [node.name] if node.op_type in _COMPUTING and not is_scale else []
    return names


def weighted_nodes(model):
    """Return the name of the weights of each convolution and matrix product that has its own."""
    stored = {it.name for it in model.graph.initializer if len(it.dims) > 1}
    sources = {it.output[0]: it.input[0] for it in model.graph.node if "Dequantize" in it.op_type}
    heavy = (it for it in model.graph.node if it.op_type.startswith(("Conv", "MatMul", "Gemm")))
    weights = {it.name: sources.get(it.input[1], it.input[1]) for it in heavy}
    return {node: name for node, name in weights.items() if name in stored}


def plant_and_diagnose(graph, random, in_provider, count=1):
    """Return the planted faults as (node, kind), and the command's result."""
    model, options = onnx.load(graph.path), ("--inputs", graph.inputs)
    if in_provider:
        nodes = random.sample(computing_nodes(model), count)
        faults = [(node, random.choice(_OF_A_KERNEL)) for node in nodes]
        with mock.patch.dict(os.environ, faulty_provider(*faults)):
            return faults, diagnose(graph.path, *options)
    if graph.path == graph.source and random.random() < 0.5:
        nodes = random.sample(computing_nodes(model), count)
        faults = [(node, random.choice(_OF_A_KERNEL)) for node in nodes]
        for fault in faults:
            distort(model, *fault)
    else:
        weights = weighted_nodes(model)
        faults = [(it, random.choice([*_OF_WEIGHTS])) for it in random.sample([*weights], count)]
        for node, kind in faults:
            change_constant(model, weights[node], _OF_WEIGHTS[kind])
    if random.random() < 0.5:
        rename_everything(model)
        faults = [(node, f"{kind}, renamed") for node, kind in faults]
    onnx.save(model, "planted.onnx")
    return faults, diagnose("planted.onnx", *options, "--reference", graph.source)


def blamed(ran):
    """Return the faulty nodes. A node that was added after another stands for that one."""
    return [fault["node"].partition("~")[0] for fault in ran.json["faults"]]
