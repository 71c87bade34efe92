"""Small graphs that are hard cases for placement. Each builder returns the file's path."""

from pathlib import Path

import numpy as np
import onnx

from .commands import harness


def write_graph(path, text, weights=None, opset=20, named=True, **saving):
    """Save a graph. `text` is the graph in ONNX's text syntax, without the graph's name."""
    graph = onnx.parser.parse_graph(f"g {text}")
    for name, values in (weights or {}).items():
        graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    for index, node in enumerate(graph.node if named else ()):
        node.name = f"{node.op_type}_{index}"
    opsets = [onnx.helper.make_opsetid("", opset)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **saving)
    return Path(path)


def layer_weights(layers):
    random = np.random.default_rng(0)
    return {f"w{n}": random.normal(0, 0.4, (16, 16)).astype(np.float32) for n in range(layers)}


def _layers(count):
    """Return the text of `count` layers, with input t0 and output t{count}."""
    return " ".join(f"m{n} = MatMul(t{n}, w{n}) t{n + 1} = Tanh(m{n})" for n in range(count))


def dense(path="dense.onnx", batch=1, layers=4, **options):
    """Write two nodes for each layer. If `batch` is a string, the batch dimension is free."""
    text = f"(float[{batch},16] t0) => (float[{batch},16] t{layers}) {{ {_layers(layers)} }}"
    return write_graph(path, text, layer_weights(layers), **options)


def fused():
    """Write forty nodes that a provider fuses into one, between two nodes that no NPU accepts."""
    body = f"t0 = Hardmax(x) {_layers(20)} y = Hardmax(t20)"
    text = f"(float[1,16] x) => (float[1,16] y) {{ {body} }}"
    return write_graph("fused.onnx", text, layer_weights(20))


def cheap_ops():
    """Write thirty-six cheap nodes, and one node that does nearly all the compute."""
    chain = " ".join(f"t{n + 1} = {('Tanh', 'Sigmoid')[n % 2]}(t{n})" for n in range(36))
    square = "double[256,256]"
    takes, gives = f"float[1,16] t0, {square} a, {square} b", f"float[1,16] t36, {square} c"
    return write_graph("cheap-ops.onnx", f"({takes}) => ({gives}) {{ {chain} c = MatMul(a, b) }}")


def looping():
    """Write a matmul that an NPU accepts, and a smaller float64 matmul that runs 1,000 times."""
    text = """(float[1,64] x, float[1,32] d) => (float[1,64] y, float[1,32] e) {
        y = MatMul(x, w)
        e = Loop(turns, "", d)
        <body = b (int64 i, bool go, float[1,32] s) => (bool on, float[1,32] t) {
            on = Identity(go)  [widen] u = Cast<to = 11>(s)
            [turn] m = MatMul(u, v)  t = Cast<to = 1>(m) }> }"""
    weights = {"w": np.eye(64, dtype=np.float32), "v": np.eye(32), "turns": np.int64(1000)}
    return write_graph("loop.onnx", text, weights)


def with_a_function():
    """Write three nodes, two of them inside a model-local function."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20, "own": 1]>
        g (float[1,16] x, float[16,16] w) => (float[1,16] y) { t = own.Layer(x, w) y = Hardmax(t) }
        <domain: "own", opset_import: ["": 20]>
        Layer (a, b) => (c) { m = MatMul(a, b) c = Tanh(m) }""")
    onnx.save(model, "function.onnx")
    return Path("function.onnx")


def mixed_inputs():
    text = """(uint8[1,8] pixels, bool[1,8] mask, float scale, float[1,8] bias) => (float[1,8] y) {
        p = Cast<to = 1>(pixels)  q = Add(p, bias)  r = Where(mask, q, p)  y = Mul(r, scale) }"""
    return write_graph("mixed-inputs.onnx", text, {"bias": np.full((1, 8), 0.5, np.float32)})


def two_outputs(path="two-outputs.onnx", small=1e-4):
    text = """(float[1,16] x) => (float[1,16] boxes, float[1,16] scores) {
        boxes = Mul(x, large)  scores = Mul(x, small) }"""
    return write_graph(path, text, {"large": np.float32([1e3]), "small": np.float32([small])})


def place(graph, *options, route="ort-cpu"):
    return harness("place", graph, *(["--route", route] if route else []), "--runs", 2, *options)


def refusal_codes(ran):
    return [refusal["code"] for refusal in ran.json["refusals"]]
