"""`diagnose --reference` on a file that was exported or quantised badly."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

from ...support.commands import python
from ...support.diagnosing import diagnose, named, plant
from ...support.graphs import dense, write_graph
from ...support.planting import change_constant, rename_everything, set_attribute

X = np.random.default_rng(1).normal(size=(1, 8, 6, 6)).astype(np.float32)


def blocks(path="float.onnx", spread=1.0):
    """Write three residual blocks. With a `spread`, one layer's channels differ widely in size."""
    random = np.random.default_rng(0)
    weights = {f"w{n}": np.float32(random.normal(0, 0.3, (8, 8, 1, 1))) for n in range(6)}
    weights["w2"][0] *= -spread * np.sign(weights["w2"][0])
    text = " ".join(
        f"a{n} = Conv(t{n}, w{2 * n}) r{n} = Relu(a{n}) b{n} = Conv(r{n}, w{2 * n + 1}) "
        f"s{n} = Add(b{n}, t{n}) t{n + 1} = Relu(s{n})"
        for n in range(3)
    )
    np.savez("x.npz", t0=X)
    return write_graph(path, f"(float[1,8,6,6] t0) => (float[1,8,6,6] t3) {{ {text} }}", weights)


def quantise(source, **options):
    samples = iter([{"t0": X}, None])
    reader = SimpleNamespace(get_next=lambda: next(samples))
    # Seven-bit weights cannot overflow the 16-bit sums of an x86 CPU without VNNI.
    options = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True, **options}
    quantization.quantize_static(source, "int8.onnx", reader, **options)
    return "int8.onnx"


def edited(path, *changes):
    model = onnx.load(path)
    for change in changes:
        change(model)
    onnx.save(model, "edited.onnx")
    return "edited.onnx"


def roll(name):
    return lambda model: change_constant(model, name, lambda it: np.roll(it, 1, axis=0))


def against_float(graph, *options):
    return diagnose(graph, "--reference", "float.onnx", "--inputs", "x.npz", *options)


@pytest.mark.parametrize("renamed", [False, True])
def test_two_faults_of_an_export_are_found_by_name_and_by_structure(renamed):
    def subtract(model):
        model.graph.node[13].op_type = "Sub"

    ran = against_float(edited(blocks(), roll("w2"), subtract, *[rename_everything][:renamed]))

    causes = {fault["node"]: fault["cause"] for fault in ran.json["faults"]}
    assert (ran.status, causes.keys()) == (3, {"Conv_5", "Add_13"}), ran.stderr
    assert "differs from the reference's" in causes["Conv_5"]
    assert causes["Add_13"].startswith("The reference computes Add here.")
    assert (set(ran.json["remedy"]["nodes"]), ran.json["remedy"]["verified"]) == (set(causes), True)


def test_graphs_that_scale_at_different_places_differ_only_at_the_real_fault():
    signature, weights = "(float[4,16] x) => (float[4,16] y)", {"two": np.float32(2)}
    weights["w"] = np.float32(np.random.default_rng(0).normal(0, 0.2, (16, 16)))
    early = "a = Mul(x, two) b = MatMul(a, w) c = Tanh(b) y = Softmax(c)"
    late = "a = MatMul(x, w) b = Mul(a, two) c = Tanh(b) y = Softmax(c)"
    reference = write_graph("early.onnx", f"{signature} {{ {early} }}", weights)
    graph = write_graph("late.onnx", f"{signature} {{ {late} }}", weights)
    wrong = edited(graph, lambda model: set_attribute(model, "Softmax_3", axis=0))
    ran = diagnose(wrong, "--reference", reference, "--output", "out")

    assert named(ran) == ["Softmax_3"], ran.stderr
    assert ran.json["faults"][0]["cause"].startswith("Its axis is 0, and the reference's is the")
    shown = python("-I", ran.json["reproducer"]["script"])
    assert (shown.status, "WRONG: 'y'" in shown.stdout) == (1, True), shown.stderr


def test_an_overflow_in_float16_is_blamed_on_the_node_where_it_starts():
    body = "{ h = Cast<to = %d>(x) a = Mul(h, k) b = Mul(a, k) c = Div(b, k) y = Cast<to = 1>(c) }"
    for path, to, dtype in (("float.onnx", 1, np.float32), ("half.onnx", 10, np.float16)):
        write_graph(path, f"(float[64] x) => (float[64] y) {body % to}", {"k": dtype([300])})
    # The CPU provider computes a chain of float16 nodes in float32, unless an output breaks it.
    for path in ("float.onnx", "half.onnx"):
        model = onnx.load(path)
        model.graph.node.append(onnx.helper.make_node("Cast", ["b"], ["z"], "Cast_5", to=1))
        model.graph.node.insert(3, onnx.helper.make_node("Reshape", ["b0", "n"], ["b"], "Reshape"))
        model.graph.node[2].output[0] = "b0"
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([-1]), "n"))
        model.graph.output.append(onnx.helper.make_tensor_value_info("z", 1, [64]))
        onnx.save(model, path)
    ran = diagnose("half.onnx", "--reference", "float.onnx")

    assert named(ran) == ["Mul_2"], ran.stderr
    assert ran.json["faults"][0]["cause"].startswith("Overflow in float16: its output reaches")
    assert ran.json["remedy"]["verified"], ran.stderr


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_honest_quantisation_has_no_fault_and_damage_is_named(form):
    graph = quantise(blocks(), quant_format=quantization.QuantFormat[form])
    honest = against_float(graph)
    assert (honest.status, honest.json["faults"]) == (0, []), honest.stderr
    assert "These nodes lose the most" in honest.stderr

    def weaken(model):
        change_constant(model, "w3_quantized", lambda it: it * 0.9)

    ran = against_float(edited(graph, weaken, rename_everything))
    assert [name.removesuffix("_quant") for name in named(ran)] == ["Conv_7"], ran.stderr
    assert ran.json["faults"][0]["cause"].startswith("This is damage, not rounding")
    assert ran.json["remedy"]["verified"]


def test_a_layer_that_one_scale_ruins_is_kept_in_float():
    graph = quantise(blocks(spread=60))
    ran = against_float(graph, "--output", "out", "--min-snr", 20)

    assert named(ran)[:1] == ["Conv_5"], ran.stderr
    assert (
        ran.json["faults"][0]["cause"]
        == "Its weights lose too much with one scale for all channels."
    )
    assert ran.json["remedy"]["verified"]
    # The quantiser's own way of keeping those nodes in float must do as well.
    again = quantise("float.onnx", nodes_to_exclude=ran.json["remedy"]["from_reference"])
    right, *remedied = (
        onnxruntime.InferenceSession(path).run(None, {"t0": X})[0]
        for path in ("float.onnx", ran.json["remedy"]["graph"], again)
    )
    assert all(np.linalg.norm(it - right) < 0.1 * np.linalg.norm(right) for it in remedied)


def test_a_saturated_range_is_blamed_on_the_node_that_gives_the_tensor():
    def narrow(model):
        change_constant(model, "r1_scale", lambda it: it / 10)

    ran = against_float(edited(quantise(blocks()), narrow), "--min-snr", 20)
    assert named(ran) == ["Conv_5"], ran.stderr
    assert ran.json["faults"][0]["cause"].startswith("Saturated range: its output spans 0 to")
    assert (ran.json["remedy"]["nodes"], ran.json["remedy"]["verified"]) == (
        ["Conv_5", "Conv_7"],
        True,
    )


def test_a_fault_of_the_device_and_one_of_the_file_are_told_apart(monkeypatch):
    plant(monkeypatch, ("Conv_10", "scale"))
    ran = against_float(edited(quantise(blocks()), roll("w0_quantized")))

    kinds = {fault["node"]: fault["kind"] for fault in ran.json["faults"]}
    assert kinds == {"Conv_0": "export", "Conv_10": "provider"}, ran.stderr
    remedy = ran.json["remedy"]
    assert (remedy["on_cpu"], remedy["verified"]) == (["Conv_10"], True)


def test_external_weights_are_read_and_nothing_is_written_beside_them():
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    reference = dense("models/right.onnx", **external)
    ran = diagnose(edited(dense(), roll("w1")), "--reference", reference)
    assert named(ran) == ["MatMul_2"], ran.stderr
    assert sorted(it.name for it in Path("models").iterdir()) == ["right.onnx", "weights"]
