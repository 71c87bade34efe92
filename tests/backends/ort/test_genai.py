"""The path that a vendor-prepared folder takes, on real onnxruntime-genai and the CPU."""

import json
from dataclasses import replace

import pytest

from edge_harness import Refused
from edge_harness.backends.ort.decoder import prepare_decoder
from edge_harness.backends.ort.routes import CPU_PROVIDER
from edge_harness.config.settings import Settings
from edge_harness.machine.hardware import HostDevice
from edge_harness.models.model import read_model
from edge_harness.planning.planner import make_plan
from edge_harness.planning.precision import format_refusal
from edge_harness.routes.registry import installed_routes
from edge_harness.routes.resolve import ResolvedRoute, resolve_named
from edge_harness.routes.table import load_config
from edge_harness.worker.wire.device import Device
from edge_harness.worker.wire.evidence import Evidence, Kernel

from ...support.commands import harness
from ...support.graphs import write_graph
from ...support.models import edit_json
from ...support.vendor_install import prepared_folder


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


@pytest.mark.parametrize("provider", ["RyzenAI", "VitisAI", "qnn", "OpenVINO"])
def test_a_folder_is_admitted_only_on_its_own_vendors_npu(tiny_model, provider):
    model = read_model(str(prepared_folder(tiny_model, provider, device_type="NPU")))

    def admits(name):
        on_npu = ResolvedRoute(installed_routes()[name], Settings(), Device("npu"))
        return format_refusal(on_npu, model, HostDevice("npu", "NPU")) is None

    own = {"qnn": "ort-qnn", "OpenVINO": "ort-openvino"}.get(provider, "ort-vitisai")
    assert list(filter(admits, ("ort-vitisai", "ort-qnn", "ort-openvino"))) == [own]


INTEL_NPU = {"device_type": "NPU", "enable_causallm": "True"}


@pytest.mark.parametrize(
    ("provider", "options", "limit"),
    [
        ("RyzenAI", {}, 4096),
        ("RyzenAI", {"hybrid_opt_max_seq_length": "512"}, 512),
        ("RyzenAI", {"hybrid_opt_max_seq_length": "512", "hybrid_opt_chunk_context": "1"}, 4096),
        ("RyzenAI", {"max_length_for_kv_cache": "2048"}, 2048),
        ("OpenVINO", INTEL_NPU, 1024),
        ("OpenVINO", {**INTEL_NPU, "load_config": '{"NPU": {"MAX_PROMPT_LEN": "3000"}}'}, 3000),
        ("OpenVINO", {**INTEL_NPU, "device_type": "GPU"}, 4096),
    ],
)
def test_a_folders_own_limit_bounds_the_context(tiny_model, provider, options, limit):
    folder = prepared_folder(tiny_model, provider, **options)
    assert read_model(str(folder)).architecture.context_limit == limit


def test_amds_own_config_file_bounds_the_context(tiny_model):
    config = prepared_folder(tiny_model) / "rai_config.json"
    config.write_text(json.dumps({"max_prompt_length": {"1.6.1": 2048, "1.7.0": 3072}}))
    assert read_model(str(config.parent)).architecture.context_limit == 2048
    config.write_text(json.dumps({"max_prompt_length": "long"}))
    with pytest.raises(Refused, match="invalid limit on tokens"):
        read_model(str(config.parent))


async def test_a_pipeline_is_profiled_and_its_folder_is_left_unchanged(open_tiny, model_copy):
    def as_a_pipeline(config):
        decoder = config["model"]["decoder"]
        caches = [f"{layer}.{part}" for layer in (0, 1) for part in ("key", "value")]
        stage = {
            "filename": decoder.pop("filename"),
            "session_options": {"log_id": "stage"},
            "inputs": ["input_ids", "attention_mask", *(f"past_key_values.{it}" for it in caches)],
            "outputs": ["logits", *(f"present.{it}" for it in caches)],
        }
        config["model"]["type"], decoder["pipeline"] = "decoder-pipeline", [{"whole": stage}]

    edit_json(config := model_copy / "genai_config.json", as_a_pipeline)
    before = config.read_bytes()
    async with open_tiny(model=model_copy) as engine:
        assert (engine.placement.basis, engine.placement.fraction) == ("time", 1)
    assert config.read_bytes() == before


@pytest.mark.parametrize(("is_precompiled", "share"), [(True, 1), (False, None)])
async def test_openvinos_npu_is_credited_only_with_a_precompiled_folder(
    tiny_model, is_precompiled, share
):
    folder = prepared_folder(tiny_model, "OpenVINO", **INTEL_NPU)
    if is_precompiled:
        text = "(float[1] x) => (float[1] y) { y = com.microsoft.EPContext(x) }"
        write_graph(folder / "model.onnx", text)
    plan = make_plan(resolve_named(load_config({"model": folder}), "ort-cpu"), 1)
    on_npu = replace(plan.route, spec=installed_routes()["ort-openvino"], device=Device("npu"))
    loading = await prepare_decoder(plan, on_npu, with_genai=True)
    ran = Evidence(kernels=[Kernel("fused", "Fused", "OpenVINOExecutionProvider", 1.0)])
    assert loading.measure(ran).fraction == share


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
