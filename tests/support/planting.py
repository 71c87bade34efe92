"""Plant a fault in a graph, by adding nodes after one node or by changing its weights."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

# Each distortion is ONNX text that computes y from x.
DISTORTIONS = {
    "scale": "k = Constant<value_float = 1.5>() y = Mul(x, k)",
    "slight": "k = Constant<value_float = 1.02>() y = Mul(x, k)",
    "negate": "y = Neg(x)",
    "nan": "k = Constant<value_float = -1e30>() a = Add(x, k) y = Sqrt(a)",
    "saturate": """a = Abs(x) m = ReduceMax<keepdims = 0>(a) k = Constant<value_float = 0.1>()
        h = Mul(m, k) l = Neg(h) b = Min(x, h) y = Max(b, l)""",
    "reverse": """s = Constant<value_ints = [-1]>() e = Constant<value_ints = [-1000000]>()
        y = Slice(x, s, e, s, s)""",
    "float16": "h = Cast<to = 10>(x) y = Cast<to = 1>(h)",
    # The CPU provider keeps float16 values in float32, until it has to move them about.
    "narrow": """s = Constant<value_ints = [-1]>() e = Constant<value_ints = [-1000000]>()
        r = Slice(x, s, e, s, s) y = Slice(r, s, e, s, s)""",
    "rare": """a = Abs(x) m = ReduceMax<keepdims = 0>(a) k = Constant<value_float = 50.0>()
        big = Greater(m, k) n = Neg(x) y = Where(big, n, x)""",
}


def distort(model, name, kind):
    """Make the named node's first output wrong, as a faulty kernel would."""
    at, node = next(it for it in enumerate(model.graph.node) if it[1].name == name)
    text = f"g (float x) => (float y) {{ {DISTORTIONS[kind]} }}"
    added, right = onnx.parser.parse_graph(text).node, node.output[0]
    node.output[0] = f"{right}~x"
    for offset, new in enumerate(added, 1):
        for edges in (new.input, new.output):
            edges[:] = [right if it == "y" else f"{right}~{it}" for it in edges]
        new.name = f"{name}~{offset}"
        model.graph.node.insert(at + offset, new)


def as_faulty_provider(model, faults):
    """Apply each fault whose nodes are all in the model. Return the kinds that are no distortion.

    A fault of several nodes needs them fused, and an output between them prevents that.
    """
    nodes, outputs = {it.name: it for it in model.graph.node}, model.graph.output
    others = []
    for *names, kind in faults:
        if not nodes.keys() >= set(names):
            continue
        if {nodes[it].output[0] for it in names[:-1]} & {it.name for it in outputs}:
            continue
        if kind in DISTORTIONS:
            distort(model, names[-1], kind)
        else:
            others.append(kind)
    return others


def change_constant(model, name, change):
    tensor = next(it for it in model.graph.initializer if it.name == name)
    values = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(values), values.dtype), name))


def set_attribute(model, name, **given):
    node = next(it for it in model.graph.node if it.name == name)
    kept = [it for it in node.attribute if it.name not in given]
    del node.attribute[:]
    node.attribute.extend([*kept, *(helper.make_attribute(*it) for it in given.items())])


def rename_everything(model):
    """Give the inner tensors and the weights other names, as another exporter would."""
    kept = {it.name for it in (*model.graph.input, *model.graph.output)} | {""}
    names = {}

    def renamed(name):
        return name if name in kept else names.setdefault(name, f"v{len(names)}")

    for node in model.graph.node:
        for edges in (node.input, node.output):
            edges[:] = map(renamed, list(edges))
    for tensor in model.graph.initializer:
        tensor.name = renamed(tensor.name)
    del model.graph.value_info[:]
