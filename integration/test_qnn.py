"""Qualcomm's own compiler and emulator, which partition a graph as they do for the NPU."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import graphs
from tests.support.commands import ROOT, harness, read_history, run_pytest
from tests.support.graphs import refusal_codes


@pytest.fixture(autouse=True)
def qnn(isolated, set_up):
    set_up("ort-qnn")


def place(graph, *options):
    return graphs.place(graph, "--allow-emulated", *options, route="ort-qnn")


def test_the_emulator_is_refused_unless_it_is_allowed():
    ran = graphs.place(graphs.dense(), route="ort-qnn")
    assert (ran.status, refusal_codes(ran)) == (2, ["emulated_device"])
    assert harness("accept", "--route", "ort-qnn").json["verdicts"] == {"ort-qnn": "NOT RUN"}


def test_a_fused_graph_is_measured_by_its_own_nodes_not_by_events():
    ran = place(graphs.fused())
    seen = ran.json["placement"]

    assert (ran.status, seen["emulated"], seen["compute_fraction"]) == (0, True, 1)
    assert (seen["device_nodes"], seen["nodes"]) == (40, 42)
    assert [(it["op"], it["count"]) for it in seen["cpu_ops"]] == [("Hardmax", 2)]
    (fused,) = (it for it in ran.json["operators"] if it["device"] == "npu")
    assert (fused["op"], fused["fused_nodes"]) == ("fused", 40)
    assert "one fused event" in ran.json["profile_note"]
    crossings = [(it["to_device"], it["bytes"], it["basis"]) for it in ran.json["crossings"]]
    assert crossings == [("npu", 64, "estimate"), ("cpu", 64, "estimate")]


def test_many_cheap_nodes_do_not_hide_the_heavy_one():
    ran = place(graphs.cheap_ops())
    seen = ran.json["placement"]

    assert (ran.status, refusal_codes(ran)) == (2, ["provider_declined_graph"])
    assert (seen["device_nodes"], seen["nodes"], seen["fraction"]) == (36, 37, 0)
    assert "float64 MatMul" in ran.json["refusals"][0]["message"]
    assert ran.json["timing"] is None


def test_a_loop_on_the_cpu_counts_at_every_iteration():
    ran = place(graphs.looping())
    assert (ran.status, refusal_codes(ran)) == (2, ["provider_declined_graph"])
    assert ran.json["placement"]["fraction"] == pytest.approx(64**2 / (64**2 + 1000 * 32**2))


@pytest.mark.parametrize(
    ("batch", "options"),
    [("batch", ["--dim", "batch=2"]), ("batch", ["--inputs", "x.npz"]), ("?", ["--dim", "t0:0=2"])],
)
def test_a_free_dimension_once_fixed_does_not_keep_a_graph_off_the_npu(batch, options):
    np.savez("x.npz", t0=np.ones((2, 16), np.float32))
    ran = place(graphs.dense(batch=batch, named=False), *options)
    assert (ran.status, ran.json["placement"]["device_nodes"]) == (0, 8)


def test_a_graph_that_does_not_compile_is_refused_with_the_providers_message():
    ran = place(graphs.mixed_inputs())
    message = ran.json["refusals"][0]["message"]

    assert (ran.status, refusal_codes(ran)) == (2, ["provider_declined_graph"])
    assert "Failed to finalize QNN graph" in message
    assert 'soc_model = "60"' in message


@pytest.mark.usefixtures("users_cache")
def test_m0_passes_on_the_real_models_probe_and_fails_on_a_damaged_one(
    set_up, tmp_path, monkeypatch
):
    set_up("ort-qnn")
    Path("empty.toml").touch()
    files = (f"--edge-history={tmp_path}/history", f"--edge-host-profile={tmp_path}/empty.toml")
    m0 = ("-m", "m0", "--route", "ort-qnn", "--edge-allow-emulated", "--edge-runs=1")
    ran = run_pytest(*m0, *files, cwd=ROOT)

    records = {record["name"]: record for record in read_history("history")}
    passed = {name for name, record in records.items() if record["outcome"] == "passed"}
    assert (ran.status, passed - {"startup"}) == (0, {"placement", "parity"}), ran.stdout
    assert ran.last_line.startswith("ort-qnn: INCOMPLETE on npu")
    assert "emulated" in ran.last_line
    assert "onnxruntime-genai folder" in records["prompts"]["reason"]
    probe = records["placement"]["evidence"]["probe"]
    assert {part: it["graph"]["format"] for part, it in probe.items()} == dict.fromkeys(
        ("mlp", "head"), "onnx:a16w8"
    )

    whole = Path(probe["mlp"]["graph"]["path"]).parent
    damaged = shutil.copytree(whole, tmp_path / "cache" / "exports" / whole.name)
    lose_a_tenth_of_the_weights(damaged / "mlp.onnx")
    monkeypatch.setenv("EDGE_HARNESS_CACHE", str(tmp_path / "cache"))
    ran = harness("parity", "--route", "ort-qnn", "--allow-emulated")
    assert (ran.status, ran.json["verdicts"]) == (3, {"ort-qnn": "FAIL"})
    assert "out of bounds against the source model. mlp" in ran.records["parity"]["reason"]


def lose_a_tenth_of_the_weights(path):
    model = onnx.load(path)
    largest = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    values = onnx.numpy_helper.to_array(largest)
    largest.raw_data = (values * (np.random.default_rng(0).random(values.shape) > 0.1)).tobytes()
    onnx.save(model, path)


def test_doctor_runs_its_graph_on_the_emulator():
    ran = harness("doctor", "--route", "ort-qnn", "--allow-emulated")
    assert ran.status == 0, ran.stderr
    assert "a16w8 graph: 100.0% of compute on QNNExecutionProvider (emulated)" in ran.stderr
