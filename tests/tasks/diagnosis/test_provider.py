"""`diagnose` on a provider that computes a node wrongly, or cannot compile it."""

import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from edge_harness.backends.ort.cuts import OrtCutSession
from edge_harness.client.worker import Worker
from edge_harness.machine import laptop
from edge_harness.worker.wire.calls import LoadOrtGraph

from ...support import graphs
from ...support.commands import harness, python, read_history
from ...support.diagnosing import diagnose, named, plant
from ...support.graphs import dense, place, write_graph


def test_an_honest_graph_has_no_fault(monkeypatch):
    monkeypatch.setattr(laptop._contact, "host_name", "board-2")  # As under --ssh
    ran = diagnose(graphs.looping())
    assert (ran.status, ran.json["faults"], ran.json["remedy"]) == (0, [], None), ran.stderr
    assert ran.stderr.endswith("ort-cpu: no fault on cpu\n")
    assert [(it["host"], it["outcome"]) for it in read_history()] == [("board-2", "passed")]


def test_the_command_that_place_prints_finds_both_faults_and_a_remedy(monkeypatch):
    plant(monkeypatch, ("MatMul_4", "slight"), ("Tanh_29", "negate"))
    graph = graphs.dense("my graphs/deep.onnx", batch="batch", layers=20)
    placed = place(graph, "--dim", "batch=2")
    assert f"To find the faulty node: {placed.json['diagnose']}\n" in placed.stderr
    ran = harness(*shlex.split(placed.json["diagnose"])[1:])

    assert (placed.status, ran.status, named(ran)) == (3, 3, ["Tanh_29", "MatMul_4"]), ran.stderr
    negated, scaled = ran.json["faults"]
    assert (scaled["op"], scaled["local_snr_db"]) == ("MatMul", pytest.approx(34, abs=0.1))
    assert scaled["cause"] == "Its output is 1.02 times the right one."
    assert negated["local_snr_db"] == pytest.approx(-6, abs=0.1)
    assert negated["accumulated_snr_db"] != negated["local_snr_db"]
    remedy = ran.json["remedy"]
    assert (remedy["nodes"], remedy["verified"]) == (["Tanh_29", "MatMul_4"], True)


@pytest.mark.parametrize("pair", [["MatMul_2", "Tanh_3"], ["Tanh_7", "MatMul_8"]])
def test_a_fault_that_needs_two_fused_nodes_is_reported_as_that_group(monkeypatch, pair):
    """The second pair lies across two windows."""
    plant(monkeypatch, (*pair, "scale"), ("MatMul_20", "negate"))
    ran = diagnose(dense(layers=12))

    assert [fault["nodes"] for fault in ran.json["faults"]] == [["MatMul_20"], pair], ran.stderr
    assert "only when these nodes run together" in ran.json["faults"][1]["cause"]
    assert (len(ran.json["remedy"]["nodes"]), ran.json["remedy"]["verified"]) == (2, True)


@pytest.mark.parametrize(
    ("kind", "said"), [("crash", "It crashes"), ("reject", "Failed to finalize the graph")]
)
def test_a_compile_that_fails_is_narrowed_to_its_node(monkeypatch, kind, said):
    plant(monkeypatch, ("MatMul_2", kind))
    ran = diagnose(dense(layers=2), "--output", "out")

    (fault,) = ran.json["faults"]
    assert (ran.status, fault["node"], fault["kind"]) == (3, "MatMul_2", "crash")
    assert (said in fault["cause"], fault["local_snr_db"]) == (True, None), fault["cause"]
    assert ran.json["remedy"]["verified"]
    assert Path(ran.json["reproducer"]["graph"]).is_file()


def test_a_compile_that_hangs_is_a_fault(monkeypatch):
    plant(monkeypatch, ("Neg_0", "hang"))
    graph = write_graph("one.onnx", "(float[4] x) => (float[4] y) { y = Neg(x) }")
    call = Worker.call

    async def call_impatiently(worker, it):
        """Shorten only the loads that hang, so that a busy host cannot fail the others."""
        is_on_device = isinstance(it, LoadOrtGraph) and it.optimise
        if is_on_device and b"Neg" in Path(it.graph.path).read_bytes():
            settings = replace(worker.route.settings, load_timeout=0.1)
            worker.route = replace(worker.route, settings=settings)
        return await call(worker, it)

    monkeypatch.setattr(Worker, "call", call_impatiently)
    ran = diagnose(graph)
    assert (named(ran), "--load-timeout" in ran.json["faults"][0]["cause"]) == (["Neg_0"], True)


def test_no_node_is_blamed_for_a_provider_that_runs_no_graph(monkeypatch):
    plant(monkeypatch, ("reject",))
    ran = diagnose(dense(layers=2))
    assert (ran.status, ran.json["faults"]) == (2, []), ran.stderr
    assert "Failed to finalize" in ran.json["refusals"][0]["message"]


def test_a_shape_that_the_provider_leaves_to_the_cpu_is_unverified(monkeypatch):
    measure = OrtCutSession.measure

    async def decline_batches(session, cut, inputs):
        seen = await measure(session, cut, inputs)
        return seen if len(inputs["t0"]) == 1 else replace(seen, fraction=0.0)

    monkeypatch.setattr(OrtCutSession, "measure", decline_batches)
    ran = diagnose(dense(batch="batch", layers=2), "--dim", "batch=1,4")
    (note,) = ran.json["unverified"]
    assert (ran.status, "not checked on batch=4" in note) == (3, True), ran.stderr


def test_place_names_the_command_after_a_failed_compile_but_not_after_a_pass(monkeypatch):
    assert place(dense()).json["diagnose"] is None
    plant(monkeypatch, ("MatMul_2", "reject"))
    command = place(dense(), "--min-placement", 0.2).json["diagnose"]
    assert (command.split()[1], "--min-placement 0.2" in command) == ("diagnose", True)


def test_a_fault_that_one_sample_of_many_shows_is_found(monkeypatch):
    plant(monkeypatch, ("MatMul_0", "rare"))
    Path("samples").mkdir()
    for number in range(6):
        size = 100 if number == 4 else 1
        np.savez(f"samples/{number}.npz", t0=np.full((1 + number % 2, 16), size, np.float32))
    graph = dense(batch="batch", layers=2)
    placed, ran = place(graph, "--inputs", "samples"), diagnose(graph, "--inputs", "samples")

    assert [(it["dims"], it["samples"]) for it in placed.json["shapes"]] == [
        ({"batch": 1}, 3),
        ({"batch": 2}, 3),
    ]
    assert (placed.status, placed.json["outputs"][0]["sample"]) == (3, "4.npz")
    assert (named(ran), ran.json["faults"][0]["sample"]) == (["MatMul_0"], "4.npz")


def test_shapes_branches_and_sequences_do_not_stop_the_search(monkeypatch):
    text = """(float[n,16] x) => (float[n,16] y) {
        m = MatMul(x, w0)  s = Shape(m)  flat = Reshape(m, all)  e = Erf(flat)  r = Reshape(e, s)
        list = SequenceConstruct(r, m)  first = SequenceAt(list, zero)
        y = If(yes) <then_branch = a () => (float[n,16] p) { p = Add(first, x) },
                     else_branch = b () => (float[n,16] q) { q = Neg(first) }> }"""
    constants = {"all": np.int64([-1]), "zero": np.int64(0), "yes": np.array(True)}
    graph = write_graph("odd.onnx", text, graphs.layer_weights(1) | constants, named=False)
    plant(monkeypatch, ("Erf#3", "nan"))
    ran = diagnose(graph, "--dim", "n=3,1")

    assert (named(ran), ran.json["unverified"]) == (["Erf#3"], []), ran.stderr
    assert ran.json["faults"][0]["cause"] == "48 of its 48 output values are NaN."
    assert ran.json["faults"][0]["sample"] == "n=3"
    assert ran.json["remedy"]["verified"]


def test_an_overflow_that_the_cpu_hides_is_blamed_on_the_node_where_it_starts(monkeypatch):
    body = "n = Neg(x) a = Mul(n, k) b = Mul(a, k) c = Div(b, k) y = Div(c, k)"
    text = f"(float16[64] x) => (float16[64] y) {{ {body} }}"
    plant(monkeypatch, ("Mul_2", "narrow"))
    ran = diagnose(write_graph("half.onnx", text, {"k": np.float16([300])}))

    assert (named(ran), ran.json["remedy"]["verified"]) == (["Mul_2"], True), ran.stderr
    assert ran.json["faults"][0]["cause"].startswith("Overflow in float16")


def test_a_node_that_is_random_on_the_cpu_too_is_not_blamed():
    text = "(float[64] x) => (float[64] y) { y = Dropout(x, half, training) }"
    constants = {"half": np.float32(0.5), "training": np.array(True)}
    ran = diagnose(write_graph("dropout.onnx", text, constants))
    assert (ran.status, ran.json["faults"]) == (3, []), ran.stderr
    assert "other values on each run" in ran.json["unverified"][0]


def test_small_errors_that_add_up_are_explained_by_the_largest(monkeypatch):
    plant(monkeypatch, ("MatMul_0", "float16"))
    ran = diagnose(dense(layers=3), "--min-snr", 100)
    assert (named(ran), ran.json["remedy"]["verified"]) == (["MatMul_0"], True), ran.stderr
    assert ran.json["faults"][0]["cause"].startswith("It is within its own bound")


def test_an_output_that_proves_nothing_does_not_pass():
    text = "(float[4] x) => (float[4] y) { y = Sub(x, x) }"
    ran = diagnose(write_graph("zeros.onnx", text))
    assert (ran.status, ran.json["faults"]) == (3, [])
    assert "only zeros" in ran.json["unverified"][0]


def test_the_reproducer_runs_alone_and_says_whether_it_holds_weights(monkeypatch):
    plant(monkeypatch, ("MatMul_2", "negate"), ("Tanh_5", "slight"))
    ran = diagnose(dense(layers=3), "--output", "out")
    product, tanh = (fault["reproducer"] for fault in ran.json["faults"])

    assert ran.json["reproducer"] == product
    assert (product["weight_bytes"], product["has_weights"]) == (16 * 16 * 4, True)
    assert (tanh["has_weights"], "which holds no weights" in ran.stderr) == (False, True)
    # The planted fault is in the harness's worker, so ONNX Runtime alone is right.
    honest = python("-I", product["script"])
    assert (honest.status, "correct: 'm1'" in honest.stdout) == (0, True), honest.stderr
    assert "earlier diagnosis" in diagnose(dense(), "--output", "out").json["error"]["message"]


def test_a_reproducer_holds_only_its_own_weights_and_counts_those_of_every_form(monkeypatch):
    body = "c = Constant<value_floats = [1.0, 2.0]>() a = Mul(x, c) b = Add(a, w) y = Tanh(b)"
    model = onnx.load(write_graph("forms.onnx", f"(float[2] x) => (float[2] y) {{ {body} }}"))
    parts = map(onnx.numpy_helper.from_array, (np.float32([0.3, 0.4]), np.int64([0, 1])), "wi")
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2]))
    onnx.save(model, "forms.onnx")
    plant(monkeypatch, *((name, "scale") for name in ("Mul_1", "Add_2", "Tanh_3")))
    ran = diagnose("forms.onnx", "--output", "out")

    sizes = {it["node"]: it["reproducer"]["weight_bytes"] for it in ran.json["faults"]}
    assert sizes == {"Mul_1": 8, "Add_2": 8, "Tanh_3": 0}, ran.stderr


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--min-snr", "high"], "--min-snr must be"),
        (["--output", "dense.onnx"], "Cannot use --output"),
        (["--output", "mine"], "holds Remedy.ONNX"),  # Windows and macOS ignore the case.
        (["--reference", "latin.onnx"], "not UTF-8"),
        (["--inputs", "."], "has no .npz file"),
        (["--inputs", "samples"], 'b.npz: "t0" is float64'),
        (["--reference", "other.onnx"], "no name in common"),
    ],
)
def test_bad_input_is_named(options, said):
    dense("mine/Remedy.ONNX")
    Path("latin.onnx").write_bytes(Path(dense()).read_bytes().replace(b"\x02m1", b"\x02m\xe9"))
    Path("mine/fault-injection.md").touch()
    Path("samples").mkdir()
    np.savez("samples/a.npz", t0=np.ones((1, 16), np.float32))
    np.savez("samples/b.npz", t0=np.ones((1, 16)))
    dense("other.onnx", layers=2)
    ran = diagnose(dense(), *options)
    assert (ran.status, said in ran.json["error"]["message"]) == (2, True), ran.stderr


def test_a_graph_that_the_cpu_cannot_run_is_refused_and_no_node_is_blamed():
    ran = diagnose(write_graph("odd.onnx", "(float[1] x) => (float[1] y) { y = Frobnicate(x) }"))
    assert (ran.status, "Frobnicate" in ran.json["error"]["message"]) == (2, True)
