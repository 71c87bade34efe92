"""DirectML, OpenVINO and CUDA, against the fakes of support/vendor/."""

import asyncio
import os
import platform
import sys
from pathlib import Path

import pytest

from edge_harness import Refused, open_graph
from edge_harness.machine import windows
from edge_harness.planning.planner import make_plan
from edge_harness.routes.interpreters.interpreter import Interpreter
from edge_harness.routes.resolve import resolve_named
from edge_harness.routes.table import load_config

from ...support.commands import read_history
from ...support.graphs import dense, fused, place, refusal_codes, write_graph
from ...support.vendor_install import describe_machine, write_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fakes are shell scripts")

ADAPTERS = [("GeForce", 0x10DE, "1"), ("Radeon 890M", 0x1002, "0")]


@pytest.fixture
def pretend(monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "6.1")
    monkeypatch.setenv("EDGE_HARNESS_PYTHON_ORT_DML", "python.exe")
    for route in ("ORT_OPENVINO", "ORT_CUDA"):
        monkeypatch.setenv(f"EDGE_HARNESS_PYTHON_{route}", str(write_python("vendor/python")))
    return lambda build="directml", **machine: describe_machine(monkeypatch, build, **machine)


@pytest.fixture
def wsl(pretend, monkeypatch, tmp_path):
    """Fake WSL: interop, a wslpath that logs its arguments, and this Python as python.exe."""
    monkeypatch.setattr(platform, "release", lambda: "6.6-microsoft-standard-WSL2")
    monkeypatch.setattr(windows, "BINFMT_MISC", tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    Path("WSLInterop").write_text("enabled\n")
    Path("wslpath").write_text('#!/bin/sh\necho "$@" >>translated; echo "$2"\n')
    Path("wslpath").chmod(0o755)
    write_python("python.exe", first='echo "$WSLENV" >wslenv')


def sessions():
    return read_history("sessions.jsonl")


async def placement_on(route, graph=None, **settings):
    async with open_graph(graph or dense(), route=route, **settings) as session:
        return session.placement


@pytest.mark.usefixtures("wsl")
def test_directml_from_wsl_takes_the_integrated_gpu_unless_told(pretend):
    pretend(adapters=ADAPTERS)
    ran = place(dense(), route="ort-dml")
    asyncio.run(placement_on("ort-dml", device="gpu_discrete"))

    assert (ran.status, ran.json["device"]) == (0, "gpu_integrated (Radeon 890M)")
    assert ran.json["timing"]["cpu_s"] > 0
    assert sessions() == [{"device_id": number, "mem_pattern": False} for number in "10"]
    assert f"-w {Path('dense.onnx').absolute()}" in Path("translated").read_text()
    assert "ORT_DISABLE_TELEMETRY" in Path("wslenv").read_text().split(":")


@pytest.mark.usefixtures("wsl")
@pytest.mark.parametrize(
    ("script", "code", "said"),
    [
        ({"takes": False}, "provider_declined_graph", "only 0.0% of compute"),
        ({"falls_back": True}, "provider_declined_graph", "fell back to the CPU"),
        ({"adapters": [("Basic Render Driver", 0x1414, "0")]}, "emulated_device", "software"),
        ({"adapters": []}, "route_unavailable", "finds no device"),
    ],
)
async def test_directml_is_refused_where_no_gpu_ran_the_graph(pretend, script, code, said):
    pretend(**{"adapters": ADAPTERS, **script})
    with pytest.raises(Refused, match=said) as raised:
        await placement_on("ort-dml")
    assert raised.value.code == code


@pytest.mark.usefixtures("wsl")
def test_prefer_falls_back_and_records_the_refusal_but_device_does_not(pretend):
    pretend(adapters=ADAPTERS)
    preferred = place(dense(), "--prefer", "npu", route="ort-dml")
    insisted = place(dense(), "--device", "npu", route="ort-dml")

    assert (preferred.status, refusal_codes(preferred)) == (0, ["device_unreachable"])
    assert (insisted.status, refusal_codes(insisted)) == (2, ["device_unreachable"])


@pytest.mark.usefixtures("wsl")
def test_directml_is_planned_with_the_prompt_in_one_chunk(pretend, tiny_model):
    pretend(adapters=ADAPTERS)
    config = load_config({"model": tiny_model, "max_num_batched_tokens": 16, "max_model_len": 99})
    plans = (make_plan(resolve_named(config, name), 1) for name in ("ort-dml", "ort-cpu"))
    assert [plan.admission()[2].chunk for plan in plans] == [99, 16]


@pytest.mark.usefixtures("wsl")
def test_a_windows_worker_gets_a_hub_snapshot_without_symbolic_links():
    blob, snapshot = Path("blobs/0a1b").absolute(), Path("snapshots/main").absolute()
    for folder in (blob.parent, snapshot):
        folder.mkdir(parents=True)
    blob.write_text("weights")
    (snapshot / "model.safetensors").symlink_to("../../blobs/0a1b")

    copy = Interpreter("python.exe").model_folder(snapshot) / "model.safetensors"
    assert (copy.is_symlink(), copy.samefile(blob)) == (False, True)
    assert Interpreter("python.exe").model_folder(blob.parent) == blob.parent
    assert Interpreter("python").model_folder(snapshot) == snapshot


def split_with_dynamic_shapes():
    text = """(float[16] x) => (float[1,1] y) {
        i = NonZero(x)  f = Cast<to = 1>(i)  t = Transpose(f)  y = MatMul(f, t) }"""
    return write_graph("dynamic.onnx", text)


@pytest.mark.parametrize("graph", [dense, fused], ids=["whole", "split"])
async def test_openvinos_npu_is_credited_only_with_a_graph_that_it_compiles(pretend, graph):
    pretend("openvino")
    assert (await placement_on("ort-openvino", graph())).compute_fraction == 1
    assert sessions()[-1]["device_type"] == "NPU"

    pretend("openvino", compiles=False)
    with pytest.raises(Refused, match="ZE_RESULT_ERROR") as raised:
        await placement_on("ort-openvino", graph())
    assert raised.value.code == "provider_declined_graph"


async def test_a_part_that_openvinos_npu_compiles_during_the_run_is_unverified(pretend):
    pretend("openvino", compiles=False)
    with pytest.raises(Refused, match="dynamic shapes") as raised:
        await placement_on("ort-openvino", split_with_dynamic_shapes())
    assert raised.value.code == "placement_unverified"
    on_gpu = await placement_on(
        "ort-openvino", split_with_dynamic_shapes(), device="gpu_integrated"
    )
    assert on_gpu.fraction == 1


async def test_cuda_takes_the_discrete_gpu_without_tf32_and_refuses_a_fallback(pretend):
    machine = {"gpus": [("Orin", 1), ("NVIDIA GeForce RTX 4070", 0)], "cuda_driver": 13010}
    pretend("cuda", **machine)
    async with open_graph(dense(), route="ort-cuda") as session:
        device = session.route.device
        assert (str(device), device.driver) == (
            f"gpu_discrete ({machine['gpus'][1][0]})",
            "CUDA 13.1",
        )
        assert session.placement.fraction == 1
    assert (sessions()[0]["device_id"], sessions()[0]["use_tf32"]) == ("1", "0")

    pretend("cuda", falls_back=True, **machine)
    with pytest.raises(Refused, match="fell back to the CPU"):
        await placement_on("ort-cuda")


@pytest.mark.parametrize(
    ("machine", "said"),
    [
        ({}, "the NVIDIA driver is not installed"),
        ({"gpus": []}, "finds no device"),
        ({"gpus": [("T4", 0)], "cuda_driver": 12080}, "supports only CUDA 12.8"),
    ],
)
def test_cuda_is_missing_without_a_usable_driver(pretend, machine, said):
    pretend("cuda", **machine)
    assert said in resolve_named(load_config({}), "ort-cuda").reason
