"""The path that a vendor-prepared folder takes, on real onnxruntime-genai and the CPU."""

from dataclasses import replace

import pytest

from edge_harness.backends.ort.routes import CPU_PROVIDER
from edge_harness.config.settings import Settings
from edge_harness.machine.hardware import HostDevice
from edge_harness.models.model import read_model
from edge_harness.planning.precision import format_refusal
from edge_harness.routes.registry import installed_routes
from edge_harness.routes.resolve import ResolvedRoute
from edge_harness.worker.wire.device import Device

from ...support.commands import harness
from ...support.models import edit_json


async def tokens(opening):
    async with opening as engine:
        streams = [
            await engine.submit(prompt, max_tokens=40, ignore_eos=True)
            for prompt in ("Hello", "A prompt of more than one chunk. " * 10, "Hello")
        ]
        return engine, [(await stream.finish()).token_ids for stream in streams]


async def test_genai_gives_the_tokens_of_the_harnesss_own_loop(open_tiny, model_copy):
    _, expected = await tokens(open_tiny())

    def as_a_vendor_would(config):
        config["model"]["decoder"]["session_options"]["provider_options"] = [{"RyzenAI": {}}]
        config["model"]["eos_token_id"] = expected[0][3]
        config["search"].update(do_sample=True, top_k=50, repetition_penalty=1.5)

    edit_json(model_copy / "genai_config.json", as_a_vendor_would)
    for settings in ({"genai": True}, {"model": model_copy, "max_num_seqs": 2}):
        engine, seen = await tokens(open_tiny(**settings))
        assert (engine.loading.services[0], seen) == ("genai-text", expected)
        assert (engine.placement.basis, engine.placement.fraction) == ("time", 1)


@pytest.mark.parametrize(
    ("route", "options", "named"),
    [
        ("ort-openvino", {"OpenVINO": {"device_type": "NPU"}}, None),
        ("ort-openvino", {"OpenVINO": {"device_type": "GPU.0"}}, "GPU"),
        ("ort-openvino", {"OpenVINO": {}}, "CPU"),
        ("ort-qnn", {"qnn": {"backend_path": "C:\\gpu\\QnnHtp.dll"}}, None),
        ("ort-qnn", {"qnn": {"backend_path": "libQnnCpu.so"}}, "CPU"),
        ("ort-qnn", {"qnn": {"device_filtering_options": {"hardware_device_type": "gpu"}}}, "GPU"),
    ],
)
def test_a_folder_for_another_device_is_not_credited_to_the_npu(model_copy, route, options, named):
    stage = {"filename": "model.onnx", "session_options": {"provider_options": [options]}}
    edit_json(
        model_copy / "genai_config.json",
        lambda config: config["model"]["decoder"].update(pipeline=[{"decode": stage}]),
    )
    on_npu = ResolvedRoute(installed_routes()[route], Settings(), Device("npu"))
    refusal = format_refusal(on_npu, read_model(str(model_copy)), HostDevice("npu", "NPU"))
    assert f"run on {named}" in refusal.message if named else refusal is None


@pytest.fixture
def npu_without_a_probe(monkeypatch):
    """A route that cannot run exports, on a provider that is listed and takes nothing."""
    idle = replace(CPU_PROVIDER, name="AzureExecutionProvider")
    route = replace(installed_routes()["ort-cpu"], provider=idle, export_target=None)
    monkeypatch.setitem(installed_routes(), "ort-cpu", route)


@pytest.mark.usefixtures("npu_without_a_probe")
def test_a_folder_that_runs_on_the_cpu_fails_the_devices_placement(tiny_model):
    ran = harness("accept", "--model", tiny_model, "--only", "placement")
    assert (ran.status, ran.records["placement"]["evidence"]["fraction"]) == (3, 0)
    assert "Too little of the decoder" in ran.records["placement"]["reason"]
