import platform
import sys
import venv
from pathlib import Path

import pytest

from edge_harness.machine import windows
from edge_harness.routes.interpreters.interpreter import Interpreter
from edge_harness.routes.resolve import resolve_named
from edge_harness.routes.table import load_config
from edge_harness.worker.wire.device import Device, Inspection

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="stands in for WSL")


def resolved(name, **given):
    return resolve_named(load_config(given), name)


@pytest.fixture
def host(monkeypatch, tmp_path):
    def pretend(system, release="6.1"):
        monkeypatch.setattr(platform, "system", lambda: system)
        monkeypatch.setattr(platform, "release", lambda: release)
        monkeypatch.setattr(windows, "BINFMT_MISC", tmp_path)

    return pretend


def test_the_current_interpreter_serves_the_cpu():
    route = resolved("ort-cpu")
    assert (route.available, route.reason, route.emulated) == (True, None, False)
    assert route.interpreter.executable == sys.executable


@pytest.mark.parametrize(
    ("system", "release", "route", "reason"),
    [
        ("Linux", "6.1", "ort-dml", "needs Windows, and this host runs Linux"),
        ("Darwin", "24", "ort-cuda", "needs Windows or Linux"),
        ("Linux", "6.6-microsoft-standard-WSL2", "ort-dml", "interop is off"),
        ("Linux", "6.6-microsoft-standard-WSL2", "ort-vitisai", "/etc/wsl.conf"),
    ],
)
def test_the_wrong_system_is_named(host, system, release, route, reason):
    host(system, release)
    assert reason in resolved(route).reason


@linux_only
def test_wsl_with_interop_wants_a_windows_interpreter(host, tmp_path):
    host("Linux", "6.6-microsoft-standard-WSL2")
    (tmp_path / "WSLInterop-late").write_text("enabled\ninterpreter /init\n")

    assert "not a Windows interpreter" in resolved("ort-dml").reason
    shared = Interpreter("python.exe").environment({"XLNX": "1"})["WSLENV"].split(":")
    assert {"XLNX", "ORT_DISABLE_TELEMETRY"} <= set(shared)


@linux_only
def test_a_missing_provider_says_what_was_tried_and_what_to_set(host):
    host("Linux")
    reason = resolved("ort-vitisai").reason
    assert f"tried {sys.executable}" in reason
    assert "has no VitisAIExecutionProvider" in reason
    assert "EDGE_HARNESS_PYTHON_ORT_VITISAI" in reason


def test_an_interpreter_without_the_runtime_is_not_passed_over(monkeypatch, tmp_path):
    venv.create(tmp_path / "bare", symlinks=sys.platform != "win32")
    bare = "bare/Scripts/python.exe" if sys.platform == "win32" else "bare/bin/python"
    monkeypatch.setenv("EDGE_HARNESS_PYTHON_ORT_CPU", bare)
    assert "has no onnxruntime" in resolved("ort-cpu").reason


def test_the_environment_wins_over_the_profile(monkeypatch):
    Path("edge-harness.toml").write_text("[routes.ort-cpu]\npython = 'absent/python'")
    assert "no such file" in resolved("ort-cpu").reason
    assert "host profile" in resolved("ort-cpu").reason
    monkeypatch.setenv("EDGE_HARNESS_PYTHON_ORT_CPU", sys.executable)
    assert resolved("ort-cpu").available


def test_a_runtime_that_does_not_load_is_named(tmp_path):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('DLL load failed')")
    Path("edge-harness.toml").write_text(f"[routes.ort-cpu.env]\nPYTHONPATH = '{tmp_path}'")
    assert "DLL load failed" in resolved("ort-cpu").reason


def test_a_missing_worker_script_is_named(monkeypatch):
    monkeypatch.setenv("EDGE_HARNESS_WORKER_ORT_CPU", "absent.py")
    assert "no worker script" in resolved("ort-cpu").reason


def test_an_emulator_is_refused_unless_allowed(monkeypatch):
    software = {"kind": "gpu_integrated", "emulated": True}
    monkeypatch.setattr(Interpreter, "inspect", lambda *_: Inspection([Device(**software)]))
    assert resolved("ort-webgpu").refusal.code == "emulated_device"
    allowed = resolved("ort-webgpu", allow_emulated=True)
    assert (allowed.available, allowed.emulated) == (True, True)
