"""OpenVINO on the CPU, WebGPU on a software GPU, and a real encoder on each provider."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from edge_harness import open_engine
from tests.support import graphs
from tests.support.commands import harness
from tests.support.diagnosing import diagnose
from tests.support.graphs import place, refusal_codes
from tests.support.vendor_install import prepared_folder


@pytest.fixture
def software_gpu(set_up, built):
    set_up("ort-webgpu")
    libraries = built("lavapipe") / "lib"
    Path("edge-harness.toml").write_text(f"routes.ort-webgpu.env.LD_LIBRARY_PATH = '{libraries}'")


@pytest.mark.parametrize(
    ("route", "bound_db", "seen_db"),
    [("ort-cpu", 70, 70), ("ort-openvino", 70, 70), ("ort-qnn", 35, 25)],
)
def test_minilm_is_placed_and_its_output_checked(set_up, route, bound_db, seen_db):
    """Qualcomm's float16 is less precise than the format allows. The harness must report that."""
    if route != "ort-cpu":
        set_up(route)
    Path("edge-harness.toml").write_text("routes.ort-qnn.provider-options.soc_model = '60'")
    graph = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    sizes = ("--dim", "batch_size=1", "--dim", "sequence_length=32")
    ran = place(graph, *sizes, "--allow-emulated", "--runs", 1, route=route)

    assert ran.json["admitted"], ran.stderr
    seen, (output,) = ran.json["placement"], ran.json["outputs"]
    assert (seen["basis"], seen["fraction"]) == ("compute", pytest.approx(1, abs=0.01))
    assert (output["least_snr_db"], output["snr_db"] > seen_db) == (bound_db, True)
    assert ran.status == (0 if output["snr_db"] >= bound_db else 3)


def test_openvino_passes_every_criterion(set_up, tiny_model, tiny_checkpoint):
    set_up("ort-openvino")
    model = ("--model", tiny_model, "--reference", tiny_checkpoint)
    ran = harness("accept", "--route", "ort-openvino", "--device", "cpu", *model)

    assert ran.json["verdicts"] == {"ort-openvino": "PASS"}, ran.stderr
    evidence = ran.records["placement"]["evidence"]
    assert evidence["provider"] == "OpenVINOExecutionProvider"
    assert list(evidence["probe"]) == ["mlp", "head"]


async def test_the_environment_that_setup_builds_runs_a_folder_for_openvino(set_up, tiny_model):
    set_up("ort-openvino")
    folder = prepared_folder(tiny_model, "OpenVINO", device_type="CPU")
    async with open_engine(route="ort-openvino", device="cpu", model=folder) as engine:
        stream = await engine.submit("Hello", max_tokens=8, ignore_eos=True)
        assert len((await stream.finish()).token_ids) == 8
    assert engine.placement.provider == "OpenVINOExecutionProvider"
    assert engine.placement.is_at_least(0.5)


def test_openvino_does_not_report_the_cpu_as_an_npu(set_up):
    set_up("ort-openvino")
    Path("edge-harness.toml").write_text("routes.ort-openvino.provider-options.device_type = 'CPU'")
    ran = place(graphs.dense(), "--device", "npu", route="ort-openvino")
    assert (ran.status, refusal_codes(ran)) == (2, ["device_unreachable"])


@pytest.mark.usefixtures("software_gpu")
def test_webgpu_runs_a_graph_once_the_software_adapter_is_allowed():
    assert refusal_codes(place(graphs.fused(), route="ort-webgpu")) == ["emulated_device"]
    ran = place(graphs.dense(), "--allow-emulated", route="ort-webgpu")

    seen = ran.json["placement"]
    assert (ran.status, seen["provider"]) == (0, "WebGpuExecutionProvider")
    assert (seen["fraction"], seen["emulated"]) == (1, True)


@pytest.mark.usefixtures("software_gpu")
async def test_webgpu_generates_the_cpus_tokens(tiny_model):
    """The prompt is short, because this provider's attention is wrong here from 32 tokens on."""
    tokens = {}
    for route in ("ort-cpu", "ort-webgpu"):
        emulated = {"allow_emulated": True, "emulated_text": True, "max_model_len": 32}
        async with open_engine(route=route, model=tiny_model, **emulated) as engine:
            stream = await engine.submit("Hello", max_tokens=8, ignore_eos=True)
            tokens[route] = (await stream.finish()).token_ids
    assert len(tokens["ort-cpu"]) == 8
    assert tokens["ort-webgpu"] == tokens["ort-cpu"]
    assert engine.placement.is_at_least(0.99)


@pytest.mark.usefixtures("software_gpu")
def test_diagnose_finds_webgpus_wrong_attention_and_its_reproducer_shows_it(
    tiny_model, built, set_up_once, monkeypatch
):
    empty = np.zeros((1, 2, 0, 16), np.float32)
    cache = {f"past_key_values.{n}.{part}": empty for n in (0, 1) for part in ("key", "value")}
    np.savez("x.npz", input_ids=[range(64)], attention_mask=[[1] * 64], **cache)
    options = ("--inputs", "x.npz", "--allow-emulated", "--output", "out")
    ran = diagnose(tiny_model / "model.onnx", *options, route="ort-webgpu")

    assert [it["op"] for it in ran.json["faults"]] == ["GroupQueryAttention"] * 2, ran.stderr
    assert "indices 8 to 63 of axis 1" in ran.json["faults"][0]["cause"]
    assert ran.json["remedy"]["verified"]
    monkeypatch.setenv("LD_LIBRARY_PATH", str(built("lavapipe") / "lib"))
    monkeypatch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    script = [set_up_once("ort-webgpu"), "-I", ran.json["reproducer"]["script"]]
    alone = subprocess.run(script, capture_output=True, text=True, timeout=600)
    assert (alone.returncode, "WRONG" in alone.stdout) == (1, True), alone.stderr
