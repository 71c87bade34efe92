"""The VitisAI and DirectML code, against the fakes of support/vendor/."""

import asyncio
import json
import os
import platform
import sys
from pathlib import Path

import pytest

from edge_harness import Refused, open_graph
from edge_harness.machine import windows
from edge_harness.routes.resolve import resolve_named
from edge_harness.routes.table import load_config

from ..support.commands import ROOT, read_history
from ..support.graphs import dense, place, refusal_codes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fakes are shell scripts")

VENDOR = ROOT / "tests" / "support" / "vendor"
ADAPTERS = [("GeForce", 0x10DE, "1"), ("Radeon 890M", 0x1002, "0")]


@pytest.fixture
def pretend(monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "6.1")
    monkeypatch.setenv("PATH", f"{VENDOR}{os.pathsep}{os.environ['PATH']}")

    def use(driver="32.0.203.280", submissions=0, **script):
        Path("fake-vendor.json").write_text(json.dumps(script))
        env = f"PYTHONPATH = '{VENDOR}', DRIVER = '{driver}', SUBMISSIONS = '{submissions}'"
        Path("edge-harness.toml").write_text(
            f"[routes.ort-vitisai]\nenv = {{ {env} }}\nprovider-dir = 'amd'\n"
            f"[routes.ort-dml]\nenv = {{ {env} }}\npython = 'python.exe'"
        )

    Path("amd").mkdir()
    Path("amd/onnxruntime_vitisai_ep.dll").touch()
    # Keeps cached inspections separate between tests.
    monkeypatch.setenv("FAKE_VENDOR_FOR", str(Path.cwd()))
    return use


@pytest.fixture
def wsl(pretend, monkeypatch, tmp_path):
    """Fake WSL: interop, a wslpath that logs its arguments, and this Python as python.exe."""
    monkeypatch.setattr(platform, "release", lambda: "6.6-microsoft-standard-WSL2")
    monkeypatch.setattr(windows, "BINFMT_MISC", tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    Path("WSLInterop").write_text("enabled\n")
    for name, body in {
        "wslpath": 'echo "$@" >>translated; echo "$2"',
        "python.exe": f'echo "$WSLENV" >wslenv; exec "{sys.executable}" "$@"',
    }.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)


def sessions():
    return read_history("sessions.jsonl")


async def placement_on(route, **settings):
    async with open_graph(dense(), route=route, **settings) as session:
        return session.placement


async def test_vitisai_is_admitted_on_its_report_and_its_cache_follows_the_driver(pretend):
    for driver in ("32.0.203.280", "32.0.203.280", "32.0.203.314"):
        pretend(driver, report={"all": 2377, "CPU": 8, "NPU": 2356, "VITIS_EP_CPU": 13})
        assert (await placement_on("ort-vitisai")).fraction == pytest.approx(0.991, abs=0.001)

    first, again, updated = (each["cache_key"] for each in sessions())
    assert first == again != updated


@pytest.mark.parametrize(
    ("script", "code", "fraction"),
    [
        ({"takes": False, "submissions": 5}, "provider_declined_graph", 0),
        ({"report": {"CPU": 713, "VITIS_EP_CPU": 1664}}, "provider_declined_graph", 0),
        ({}, "placement_unverified", None),
    ],
    ids=["takes nothing", "runs it on the CPU", "says nothing"],
)
def test_vitisai_is_refused_and_never_timed(pretend, script, code, fraction):
    pretend(**script)
    ran = place(dense(), route="ort-vitisai")

    assert (ran.status, refusal_codes(ran)) == (2, [code])
    assert (ran.json["placement"]["fraction"], ran.json["timing"]) == (fraction, None)


async def test_the_driver_confirms_placement_when_the_report_option_disables_the_npu(pretend):
    pretend(takes="unless it reports", submissions=1, report={"CPU": 8})
    assert (await placement_on("ort-vitisai")).fraction == 1
    assert ["enable_cache_file_io_in_mem" in each for each in sessions()] == [True, False]


def test_a_provider_folder_without_the_library_is_named(pretend):
    pretend()
    route = resolve_named(load_config({"provider_dir": "elsewhere"}), "ort-vitisai")
    assert "elsewhere has no onnxruntime_vitisai_ep.dll" in route.reason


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
