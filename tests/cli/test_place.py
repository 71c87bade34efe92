"""`edge-harness place`, on real ONNX Runtime."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from edge_harness.backends.ort.routes import CPU_PROVIDER
from edge_harness.cli.main import main
from edge_harness.routes.registry import installed_routes

from ..support import graphs
from ..support.graphs import dense, place, refusal_codes, write_graph

EXTERNAL = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}


def test_the_record_says_what_ran_where_and_how_long_it_took():
    graph = dense("模型/dense.onnx", batch="batch")
    described = ("--component", "mlp", "--source-model", "org/model", "--exporter", "by hand")
    claimed = ("--format", "onnx:fp32", "--opset", 20)
    ran = place(graph, "--dim", "batch=2", "--profile-dir", "kept", *described, *claimed)

    assert (ran.status, ran.json["admitted"], ran.json["route"]) == (0, True, "ort-cpu")
    assert ran.json["graph"] == {
        "path": str(graph.absolute()),
        "digest": f"sha256:{hashlib.sha256(graph.read_bytes()).hexdigest()}",
        "format": "onnx:fp32",
        "opset": 20,
        "component": "mlp",
        "source_model": "org/model",
        "exporter": "by hand",
    }
    seen, timing = ran.json["placement"], ran.json["timing"]
    assert (seen["fraction"], seen["basis"], seen["device_nodes"]) == (1, "compute", 8)
    assert 0 < timing["device_s"] < timing["round_trip_s"]
    assert min(timing[name] for name in ("session_s", "warm_up_s", "transport_s", "cpu_s")) > 0
    (profile,) = Path("kept").iterdir()
    assert any(event["cat"] == "Node" for event in json.loads(profile.read_bytes()))


def test_inputs_get_their_declared_types_and_the_result_is_shown(capsys):
    assert main(["external", "--graph", str(graphs.mixed_inputs()), "--route", "ort-cpu"]) == 0
    shown = capsys.readouterr().out
    assert "100.0% of nodes on CPUExecutionProvider, 4 of 4 nodes" in shown
    assert shown.endswith("ort-cpu: admitted on cpu\n")


def test_a_small_wrong_output_cannot_hide_behind_a_large_right_one():
    wrong = graphs.two_outputs("wrong.onnx", small=-1e-4)
    ran = place(wrong, "--reference", graphs.two_outputs())

    assert ran.status == 3
    assert {it["name"]: it["ok"] for it in ran.json["outputs"]} == {"boxes": True, "scores": False}


def test_nodes_without_names_are_counted_and_their_external_data_is_found():
    ran = place(dense("模型/model.onnx", named=False, **EXTERNAL), "--reference", dense())
    assert (ran.status, ran.json["placement"]["device_nodes"]) == (0, 8)


def test_the_nodes_inside_a_models_own_functions_are_weighed():
    seen = place(graphs.with_a_function()).json["placement"]
    assert (seen["basis"], seen["nodes"]) == ("compute", 3)


@pytest.mark.parametrize("named", [True, False])
def test_a_link_to_a_graph_whose_data_is_another_link_loads(named):
    """As in the hub's cache."""
    dense("snapshot/model.onnx", named=named, **EXTERNAL)
    Path("blobs").mkdir()
    for name, blob in {"model.onnx": "a1", "weights": "b2"}.items():
        link = Path("snapshot", name)
        link.rename(Path("blobs", blob))
        link.symlink_to(Path("..", "blobs", blob))
    ran = place("snapshot/model.onnx", "--reference", dense())

    assert (ran.status, ran.json["placement"]["device_nodes"]) == (0, 8)


def test_given_inputs_fix_a_free_dimension_and_are_the_ones_run():
    graph = write_graph("root.onnx", "(float[n] x) => (float[n] y) { y = Sqrt(x) }")
    np.savez("x.npz", x=np.float32([4, 9, 16]))
    other = write_graph("half.onnx", "(float[n] x) => (float[n] y) { y = Identity(x) }")
    ran = place(graph, "--inputs", "x.npz", "--reference", other)
    assert (ran.status, ran.json["outputs"][0]["max_abs_error"]) == (3, 12)


@pytest.mark.parametrize(
    ("inputs", "options", "said"),
    [
        (None, [], '"t0" has the free dimension "batch". Set its size with --dim batch=N'),
        (None, ["--dim", "bach=2"], 'Did you mean "batch"'),
        (None, ["--dim", "batch=999999999"], "too much for this host"),
        (None, ["--dim", "batch=1", "--opset", 17], "has opset 20, not 17"),
        (None, ["--dim", "batch=1", "--format", "onnx:a16w8"], "is onnx:fp32"),
        (None, ["--dim", "batch=1", "--reference", "absent.onnx"], "absent.onnx"),
        (None, ["--inputs", "dense.onnx"], "not a usable .npz"),
        ({}, [], 'lacks "t0"'),
        ({"t": np.zeros((2, 16), np.float32)}, [], 'no input "t"'),
        ({"t0": np.zeros((2, 16))}, [], "is float64, but the graph takes float32"),
        ({"t0": np.zeros((2, 15), np.float32)}, [], "has the shape [2, 15]"),
        ({"t0": np.zeros((2, 16), np.float32)}, ["--dim", "batch=3"], "batch=3"),
        ({"t0": np.array([{}])}, [], "not a usable .npz"),
    ],
)
def test_bad_input_is_named_before_anything_starts(inputs, options, said):
    if inputs is not None:
        np.savez("inputs.npz", **inputs)
        options = ["--inputs", "inputs.npz", *options]
    ran = place(dense(batch="batch"), *options)

    assert (ran.status, ran.json["error"]["code"]) == (2, "bad_input")
    assert said in ran.json["error"]["message"]


def test_the_routes_own_table_describes_the_graph_too():
    Path("edge-harness.toml").write_text("routes.ort-cpu.opset = 9")
    assert "has opset 20, not 9" in place(dense()).json["error"]["message"]


def test_inputs_in_a_compression_that_python_lacks_are_bad_input():
    np.savez("x.npz", t0=np.zeros((1, 16), np.float32))
    archive = bytearray(Path("x.npz").read_bytes())
    archive[archive.index(b"PK\x01\x02") + 10] = 9  # Deflate64, as Windows' Explorer may write.
    Path("x.npz").write_bytes(archive)
    assert "not a usable .npz" in place(dense(), "--inputs", "x.npz").json["error"]["message"]


def test_a_file_that_is_not_a_complete_graph_is_named():
    Path("notes.onnx").write_text("not a graph")
    dense(**EXTERNAL)
    Path("weights").unlink()
    for graph, said in [
        ("notes.onnx", "not an ONNX"),
        ("dense.onnx", "weights"),
        ("no", "no file"),
    ]:
        ran = place(graph)
        assert (ran.status, said in ran.json["error"]["message"]) == (2, True)


def test_a_graph_that_the_provider_cannot_run_is_refused_with_its_message():
    ran = place(write_graph("odd.onnx", "(float[1] x) => (float[1] y) { y = Frobnicate(x) }"))
    assert (ran.status, refusal_codes(ran)) == (2, ["provider_declined_graph"])
    assert "Frobnicate" in ran.json["refusals"][0]["message"]


@pytest.mark.parametrize(
    ("provider", "code"),
    [("AzureExecutionProvider", "provider_declined_graph"), ("NoSuch", "route_unavailable")],
)
def test_a_provider_that_is_missing_or_takes_nothing_is_never_timed(monkeypatch, provider, code):
    monkeypatch.setitem(
        installed_routes(),
        "ort-cpu",
        replace(installed_routes()["ort-cpu"], provider=replace(CPU_PROVIDER, name=provider)),
    )
    ran = place(dense(), "--min-placement", 0)

    assert (ran.status, refusal_codes(ran)) == (2, [code])
    assert (ran.json["admitted"], ran.json["timing"]) == (False, None)


def test_the_cpu_is_taken_only_when_asked_for(monkeypatch):
    for name in installed_routes().keys() - {"ort-cpu"}:
        monkeypatch.setenv(installed_routes()[name].variable("PYTHON"), "absent")
    unasked = place(dense(), route=None)

    assert (unasked.status, refusal_codes(unasked)[-1]) == (2, "no_runnable_device")
    devices = [refusal["device"] for refusal in unasked.json["refusals"]]
    assert (devices[0], "cpu" in devices) == ("npu", False)
    assert place(dense(), "--prefer", "cpu", route=None).json["route"] == "ort-cpu"
