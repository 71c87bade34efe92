"""What the PyTorch and vLLM routes are planned with, and what they refuse."""

import sys

import pytest

from edge_harness.config.settings import Settings
from edge_harness.planning.planner import make_plan
from edge_harness.routes.interpreters.interpreter import Interpreter
from edge_harness.routes.registry import installed_routes
from edge_harness.routes.resolve import ResolvedRoute
from edge_harness.worker.wire.device import Device

from ..support.commands import harness
from ..support.models import write_checkpoint


def plan(route, model, **settings):
    spec, chosen = installed_routes()[route], Settings(model=str(model), **settings)
    device = Device(next(iter(spec.devices)))
    return make_plan(ResolvedRoute(spec, chosen, device, Interpreter(sys.executable)))


@pytest.mark.parametrize(
    ("route", "dtype"),
    [("vllm-cpu", "float32"), ("torch-cuda", "bfloat16"), ("torch-dml", "float16")],
)
def test_auto_is_float32_on_a_cpu_and_otherwise_the_checkpoint_s_type(tmp_path, route, dtype):
    assert plan(route, write_checkpoint(tmp_path, torch_dtype="bfloat16")).dtype == dtype


@pytest.mark.parametrize(
    ("route", "settings", "said"),
    [
        ("vllm-cpu", {"cuda_graphs": True}, "--cuda-graphs"),
        ("vllm-cpu", {"cpu_offload": 1 << 30}, "--cpu-offload"),
        ("torch-cpu", {"compile": True}, "--compile"),
        ("vllm-cpu", {"dtype": "int4"}, "--dtype float32"),
    ],
)
def test_what_a_route_cannot_do_is_refused(tiny_checkpoint, route, settings, said):
    assert plan(route, tiny_checkpoint).admitted
    assert said in str(*plan(route, tiny_checkpoint, **settings).refusals)


def test_only_a_language_model_s_checkpoint_is_taken(tmp_path, tiny_model):
    (tmp_path / "model_index.json").write_text('{"_class_name": "StableDiffusionPipeline"}')
    for model, said in ((tmp_path, "diffusion"), (tiny_model, "ONNX export")):
        (refusal,) = plan("vllm-cpu", model).refusals
        assert (refusal.code, said in refusal.message) == ("weight_format_unsupported", True)


def test_cuda_graphs_are_budgeted(tiny_checkpoint):
    eager, graphs = (plan("vllm-cuda", tiny_checkpoint, cuda_graphs=on) for on in (False, True))
    assert graphs.budget.peak_bytes - eager.budget.peak_bytes == 2 << 30


def test_setup_says_that_it_has_no_vllm_for_windows(monkeypatch):
    monkeypatch.setenv("EDGE_HARNESS_WINDOWS_LAUNCHER", "wine")
    ran = harness("setup", "win-cuda")

    assert ran.status == 2
    assert "Windows build of vLLM" in ran.json["error"]["message"]
