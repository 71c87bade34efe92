"""`edge-harness doctor`: each step passes on a working route, and fails on a broken one."""

import errno
import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from edge_harness.backends.samples import write_counting_model
from edge_harness.doctor import STEPS
from edge_harness.routes.registry import installed_routes
from edge_harness.sessions.placement import Placement
from edge_harness.worker.describe import DESCRIPTION_PREFIX

from ..support.commands import harness
from ..support.fake_server import FakeServer
from ..support.hosts import GIB, Host, pci
from ..support.vendor_install import install_ryzen_ai, write_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fake hosts run Linux")


def doctor(*arguments):
    ran = harness("doctor", *arguments)
    ran.steps = {step["step"]: step for step in ran.json["routes"][0]["steps"]}
    return ran


def assert_stops_at(ran, step, detail, remedy):
    statuses, at = [it["status"] for it in ran.steps.values()], STEPS.index(step)
    assert list(ran.steps) == list(STEPS)
    assert statuses[at:] == ["failed", *["not run"] * (len(STEPS) - at - 1)], ran.stderr
    assert (ran.status, ran.json["routes"][0]["stopped_at"]) == (3 if step == "model" else 2, step)
    assert detail in ran.steps[step]["detail"]
    assert remedy in ran.steps[step]["remedy"]
    assert remedy in ran.stderr


def with_module(monkeypatch, name, source):
    Path("site").mkdir()
    Path(f"site/{name}.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))


def test_without_a_route_the_available_ones_run_and_the_others_are_listed(monkeypatch):
    monkeypatch.setenv("EDGE_HARNESS_PYTHON_TORCH_CPU", "absent")
    ran = doctor("--output", "reports/bundle.json")
    routes = {route["name"]: route for route in ran.json["routes"]}

    assert (ran.status, routes["ort-cpu"]["passed"]) == (0, True), ran.stderr
    assert [it["status"] for it in ran.steps.values()] == ["not applicable", *["passed"] * 5]
    assert "onnxruntime" in ran.steps["interpreter"]["facts"]["packages"]
    assert (routes["torch-cpu"]["stopped_at"], routes["server"]["passed"]) == ("interpreter", False)
    assert json.loads(Path("reports/bundle.json").read_text()) == ran.json


@pytest.mark.parametrize(
    ("files", "detail", "remedy"),
    [
        ({}, "lists no NPU from AMD", "install its driver"),
        (pci("0000:c5:00.1", "0x1022", "0x17f0", "0x118000"), "not usable", "No driver is loaded"),
    ],
)
def test_a_missing_driver(monkeypatch, tmp_path, files, detail, remedy):
    Host(monkeypatch, tmp_path).files(files)
    assert_stops_at(doctor("--route", "ort-vitisai"), "driver", detail, remedy)


def test_a_driver_that_is_too_old_for_the_wheels(monkeypatch, tmp_path):
    host, gpu = Host(monkeypatch, tmp_path), ("RTX 4090", (8, 9), 24 * GIB, 24 * GIB)
    host.nvml("575.57.08", gpu)
    assert_stops_at(doctor("--route", "vllm-cuda"), "driver", "580 or later", "Update the driver")

    monkeypatch.setenv("EDGE_HARNESS_PYTHON_VLLM_CUDA", "a-build-for-cuda-12")
    assert doctor("--route", "vllm-cuda").steps["driver"]["status"] == "passed"

    monkeypatch.delenv("EDGE_HARNESS_PYTHON_VLLM_CUDA")
    host.nvml("580.65.06", gpu)
    assert_stops_at(doctor("--route", "vllm-cuda"), "runtime", "vllm", "setup vllm-cuda")


OLD_PYTHON = {"version": [3, 9], "system": "Linux", "machine": "x86_64", "packages": {}}


@pytest.mark.parametrize(
    ("script", "detail"),
    [
        ("echo 'No module named encodings'; exit 1", "No module named encodings"),
        (f"echo '{DESCRIPTION_PREFIX}{json.dumps(OLD_PYTHON | {'import_problem': None})}'", "3.9"),
    ],
)
def test_an_unusable_interpreter(monkeypatch, script, detail):
    Path("python").write_text(f"#!/bin/sh\n{script}\n")
    Path("python").chmod(0o755)
    monkeypatch.setenv("EDGE_HARNESS_PYTHON_ORT_CPU", "./python")
    assert_stops_at(doctor("--route", "ort-cpu"), "interpreter", detail, "PYTHON_ORT_CPU")


@pytest.mark.parametrize(
    ("source", "detail"),
    [
        ("raise OSError('DLL load failed')", "DLL load failed"),
        ("import os; os._exit(9)", "status 9"),
    ],
)
def test_a_runtime_that_does_not_load(monkeypatch, source, detail):
    with_module(monkeypatch, "onnxruntime", source)
    assert_stops_at(doctor("--route", "ort-cpu"), "runtime", detail, "setup ort-cpu")


def test_a_runtime_without_the_provider():
    ran = doctor("--route", "ort-openvino")
    assert_stops_at(ran, "provider", "no OpenVINOExecutionProvider", "setup ort-openvino")


def test_a_device_that_the_runtime_does_not_list():
    ran = doctor("--route", "ort-cpu", "--device", "cpu:3")
    assert_stops_at(ran, "device", "finds no cpu:3", "another --device")


@pytest.mark.parametrize(
    ("fault", "detail", "remedy"),
    [("nan_outputs", "wrong output", "--output"), ("refuses_graphs", "cannot run", "--route")],
)
def test_a_tiny_graph_that_goes_wrong(inject, fault, detail, remedy):
    inject(fault)
    assert_stops_at(doctor("--route", "ort-cpu"), "model", detail, remedy)


@pytest.mark.parametrize(("fraction", "status"), [(None, "unverified"), (0.0, "failed")])
def test_a_graph_that_is_not_seen_on_the_device_does_not_pass(monkeypatch, fraction, status):
    async def measure(_):
        return Placement("CPUExecutionProvider", emulated=False, fraction=fraction)

    monkeypatch.setattr("edge_harness.backends.ort.graph.OrtGraphSession._measure", measure)
    ran = doctor("--route", "ort-cpu")
    assert (ran.status, ran.steps["model"]["status"]) == (3, status)


@pytest.mark.parametrize("precision", ["a16w8", "fp16"])
def test_the_graph_has_the_format_of_the_device(monkeypatch, precision):
    routes = installed_routes()
    monkeypatch.setitem(routes, "ort-cpu", replace(routes["ort-cpu"], devices={"cpu": precision}))
    ran = doctor("--route", "ort-cpu")
    assert (ran.status, f"a tiny {precision} graph" in ran.stderr) == (0, True), ran.stderr


@pytest.mark.parametrize("precision", ["a16w8", "fp32"])
def test_amds_install_passes_with_the_graph_that_its_compiler_takes(monkeypatch, precision):
    monkeypatch.setattr("platform.release", lambda: "6.14")
    install_ryzen_ai(monkeypatch)
    if precision == "fp32":
        Path("vaiml.json").write_text('{"target": "VAIML"}')
        option = f"config_file = '{Path('vaiml.json').absolute()}'"
        Path("edge-harness.toml").write_text(f"routes.ort-vitisai.provider-options.{option}")
    ran = doctor("--route", "ort-vitisai")

    assert ran.status == 0, ran.stderr
    assert f"{precision} graph: 100.0% of compute on VitisAI" in ran.steps["model"]["detail"]


def test_a_fault_in_the_vendors_interpreter_is_not_hidden_by_the_next_one(monkeypatch, tmp_path):
    Host(monkeypatch, tmp_path).files(pci("0000:c5:00.1", "0x1022", "0x17f0", "0x11", "amdxdna"))
    python = write_python(install_ryzen_ai(monkeypatch) / "bin/python", "echo no libpython; exit 1")
    assert_stops_at(doctor("--route", "ort-vitisai"), "interpreter", f"{python}: ", "VITISAI")


def test_a_backend_without_graphs_must_generate_the_known_tokens(monkeypatch):
    assert doctor("--route", "torch-cpu").status == 0

    def with_a_reversed_head(folder):
        sample = write_counting_model(folder)
        tensors = load_file(folder / "model.safetensors")
        tensors["lm_head.weight"] = tensors["lm_head.weight"][::-1].copy()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return sample

    monkeypatch.setattr("edge_harness.backends.samples.write_counting_model", with_a_reversed_head)
    assert_stops_at(doctor("--route", "torch-cpu"), "model", "not [5, 6, 7", "--output")


def test_a_server_must_answer_and_generate():
    with FakeServer(first_token_s=0, tok_s=2000) as server:
        ran = doctor("--url", server.url)
    assert ran.status == 0, ran.stderr
    assert [it["status"] for it in ran.steps.values()] == [*["not applicable"] * 4, *["passed"] * 2]

    with FakeServer(first_token_s=0, longest_answer=0) as server:
        assert_stops_at(doctor("--url", server.url), "model", "no token", "log")
    with FakeServer(key="the-right-key") as server:
        assert_stops_at(doctor("--url", server.url), "device", "HTTP 401", "API key")


def test_the_bundle_and_the_terminal_have_no_secret(monkeypatch, tmp_path):
    secrets = ["hf_abcdefghijkl", "licence-123456", "aes-0123456789", "hunter2", "maria"]
    monkeypatch.setenv("HF_TOKEN", secrets[0])
    monkeypatch.setenv("HOME", str(home := tmp_path / "maria"))
    Path("edge-harness.toml").write_text(
        f"[routes.ort-cpu]\nenv = {{ VENDOR_KEY = '{secrets[1]}' }}\n"
        f"provider-options = {{ encryption_key = '{secrets[2]}' }}\n"
    )
    leak = f"{' '.join(secrets[:3])} https://me:hunter2@index {home}/lib C:\\Users\\maria\\lib"
    with_module(monkeypatch, "onnxruntime", f"raise ImportError({leak!r})")
    ran = doctor("--route", "ort-cpu", "--output", "bundle.json")

    assert "[hidden] [hidden] [hidden] https://[hidden]@index ~/lib ~\\lib" in ran.stderr
    written = Path("bundle.json").read_text() + ran.stdout + ran.stderr
    assert [secret for secret in secrets if secret in written] == []
    assert ran.json["routes"][0]["provider_options"] == ["encryption_key"]


def test_output_replaces_only_an_earlier_bundle():
    Path("notes.json").write_text('{"mine": 1}')
    for output in ("notes.json", ".", "notes.json/below"):
        ran = harness("doctor", "--route", "server", "--output", output)
        assert (ran.status, ran.json["error"]["code"]) == (2, "bad_input")
    assert Path("notes.json").read_text() == '{"mine": 1}'

    for _ in range(2):
        assert "Wrote" in doctor("--route", "server", "--output", "bundle.json").stderr


def test_a_failed_write_keeps_the_earlier_bundle(monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    doctor("--route", "server", "--output", "bundle.json")
    earlier = Path("bundle.json").read_text() + "\n"
    Path("bundle.json").write_text(earlier)
    monkeypatch.setattr("os.fsync", full_disk)
    ran = harness("doctor", "--route", "server", "--output", "bundle.json")
    assert (ran.status, "No space left" in ran.stderr) == (2, True)
    assert Path("bundle.json").read_text() == earlier
