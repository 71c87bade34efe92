"""`ort-vitisai`, on fakes of the installs that AMD documents."""

import json
import platform
import sys
from pathlib import Path

import pytest

from edge_harness import open_engine, open_graph
from edge_harness.routes import resolve
from edge_harness.routes.table import load_config

from ...support.commands import ROOT, read_history, run_pytest
from ...support.graphs import dense, fused, place, refusal_codes
from ...support.vendor_install import (
    XCLBIN,
    describe_machine,
    install_ryzen_ai,
    prepared_folder,
    write_python,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fakes are shell scripts")

CRITERIA = {"startup", "prompts", "cancellation", "parity", "placement", "memory"}


@pytest.fixture(autouse=True)
def outside_wsl(monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "6.14")


@pytest.fixture
def windows_ml(monkeypatch):
    def use(**machine):
        describe_machine(monkeypatch, "windows-ml", **machine)
        Path("onnxruntime_vitisai_ep.dll").touch()
        monkeypatch.setenv("EDGE_HARNESS_PYTHON_ORT_VITISAI", str(write_python("python")))
        Path("edge-harness.toml").write_text("provider-dir = '.'")

    return use


def sessions():
    return read_history("sessions.jsonl")


def resolved(**settings):
    return resolve.resolve_named(load_config(settings), "ort-vitisai")


async def placement_of(graph):
    async with open_graph(graph, route="ort-vitisai") as session:
        return session.placement


@pytest.mark.parametrize(("compiler", "probe"), [("A16W8", "onnx:a16w8"), ("BF16", "onnx:fp32")])
def test_m0_passes_on_the_npu_and_fails_when_the_report_names_the_cpu(
    monkeypatch, tmp_path, tiny_model, tiny_checkpoint, compiler, probe
):
    Path("vaiml.json").write_text(json.dumps({"target": "VAIML"}))
    bf16 = f"routes.ort-vitisai.provider-options.config_file = '{tmp_path}/vaiml.json'"
    Path("host.toml").write_text(bf16 if compiler == "BF16" else "")
    folder = prepared_folder(tiny_model, hybrid_opt_token_backend="npu")
    options = [f"--edge-model={folder}", f"--edge-reference={tiny_checkpoint}"]
    options += [
        "--edge-dtype=float32",
        "--edge-runs=1",
        "--edge-threads=1",  # Spinning threads are many times slower when tests share the cores.
        f"--edge-host-profile={tmp_path}/host.toml",
    ]

    def m0(history, *more):
        route = ("--route", "ort-vitisai", f"--edge-history={tmp_path / history}")
        ran = run_pytest("-m", "m0", *route, *options, *more, cwd=ROOT)
        return ran, {record["name"]: record for record in read_history(history)}

    install_ryzen_ai(monkeypatch)
    ran, records = m0("on-npu")
    assert ran.last_line.startswith("ort-vitisai: PASS on npu"), ran.stdout
    assert {name for name in records if records[name]["outcome"] == "passed"} >= CRITERIA
    parts = records["placement"]["evidence"]["probe"].values()
    seen = {(it["graph"]["format"], it["placement"]["compute_fraction"]) for it in parts}
    assert seen == {(probe, 1)}

    install_ryzen_ai(monkeypatch, device="VITIS_EP_CPU")
    ran, records = m0("on-cpu", "--edge-only=placement")
    assert (ran.status, ran.last_line.split()[1]) == (1, "FAIL"), ran.stdout
    assert "Too little of the probe's mlp" in records["placement"]["reason"]


async def test_a_hybrid_model_that_decodes_on_the_gpu_is_unverified(monkeypatch, tiny_model):
    install_ryzen_ai(monkeypatch, hybrid=True)
    async with open_engine(route="ort-vitisai", model=prepared_folder(tiny_model)) as engine:
        assert engine.placement.fraction is None
        assert "100.0% of time" in engine.placement.reason


def test_an_unknown_device_in_the_report_is_unverified(monkeypatch):
    install_ryzen_ai(monkeypatch, device="XDNA9")
    ran = place(dense(), route="ort-vitisai")
    assert (ran.status, refusal_codes(ran)) == (2, ["placement_unverified"])
    assert "XDNA9" in ran.json["placement"]["reason"]


def test_amds_interpreter_is_preferred_to_the_one_that_setup_built(monkeypatch):
    root = install_ryzen_ai(monkeypatch)
    monkeypatch.setattr(resolve, "built_interpreter", lambda _: str(write_python("built/python")))
    assert resolved().python.executable == str(root / "bin" / "python")


def test_amds_build_without_an_npu_is_missing(monkeypatch):
    install_ryzen_ai(monkeypatch, npu=None)
    assert resolved().refusal.code == "route_unavailable"


def test_phoenix_gets_its_xclbin_and_a_missing_one_is_named(monkeypatch):
    root = install_ryzen_ai(monkeypatch, npu="NPU Phoenix")
    assert place(dense(), route="ort-vitisai").status == 0
    assert (sessions()[0]["target"], sessions()[0]["xclbin"]) == ("X1", str(root / XCLBIN))

    (root / XCLBIN).unlink()
    assert "4x4.xclbin, which is missing" in place(dense(), route="ort-vitisai").stdout


async def test_the_compiled_cache_follows_the_driver_and_the_compilers_config(monkeypatch):
    options = "{ config_file = 'vaiml.json', cache_key = 'modelcachekey' }"
    Path("edge-harness.toml").write_text(f"routes.ort-vitisai.provider-options = {options}")
    for driver, level in [("2.20", 1), ("2.20", 1), ("2.25", 1), ("2.25", 2)]:
        install_ryzen_ai(monkeypatch, driver=driver)
        Path("vaiml.json").write_text(json.dumps({"optimize_level": level}))
        assert (await placement_of(fused())).compute_fraction == 1

    first, again, *changed = (each["cache_key"] for each in sessions())
    assert first == again
    assert len({first, *changed}) == 3


@pytest.mark.parametrize(
    ("machine", "code", "fraction"),
    [
        ({"takes": False}, "provider_declined_graph", 0),
        ({"device": "VITIS_EP_CPU"}, "provider_declined_graph", 0),
        ({"reports": False, "submits": False}, "placement_unverified", None),
    ],
    ids=["takes nothing", "runs it on the CPU", "says nothing"],
)
def test_the_plugin_is_refused_and_never_timed(windows_ml, machine, code, fraction):
    windows_ml(**machine)
    ran = place(dense(), route="ort-vitisai")

    assert (ran.status, refusal_codes(ran)) == (2, [code])
    assert (ran.json["placement"]["fraction"], ran.json["timing"]) == (fraction, None)


async def test_the_driver_confirms_placement_when_the_report_option_disables_the_npu(windows_ml):
    windows_ml(takes="unless it reports")
    assert (await placement_of(dense())).fraction == 1
    assert ["enable_cache_file_io_in_mem" in each for each in sessions()] == [True, False]


def test_a_provider_folder_without_the_library_is_named(windows_ml):
    windows_ml()
    assert (
        "elsewhere has no onnxruntime_vitisai_ep.dll" in resolved(provider_dir="elsewhere").reason
    )
