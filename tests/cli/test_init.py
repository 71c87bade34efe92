"""`init` writes a profile that the harness reads, and a test that pytest runs."""

import tomllib
from pathlib import Path

from edge_harness.cli.commands import init
from edge_harness.routes.inventory import Inventory, ListedDevice

from ..support.commands import harness, run_pytest
from ..support.fake_server import FakeServer

PROFILE, TEST = Path("edge-harness.toml"), Path("test_my_model.py")


def test_the_example_runs_with_the_profile_and_can_fail():
    ran = harness("init", "--host", 'bench "7"')
    assert (ran.status, ran.json["written"]) == (0, [str(PROFILE), str(TEST)])
    assert "# cpu:0" in PROFILE.read_text()

    with FakeServer() as server:
        tested = run_pytest("--edge-url", server.url)

    assert tested.last_line.startswith("server: FAIL")  # This server does not know Paris.
    assert "assert 'Paris' in" in tested.stdout
    assert {it["host"] for it in harness("history", "list").json["records"]} == {'bench "7"'}


def test_an_existing_file_is_kept():
    PROFILE.write_text("threads = 1\n")
    ran = harness("init")
    assert (ran.status, ran.json["kept"]) == (0, [str(PROFILE)])
    assert PROFILE.read_text() == "threads = 1\n"
    assert TEST.exists()


def test_each_real_accelerator_gets_a_route(monkeypatch):
    devices = (
        ListedDevice("cpu", "x\nthreads = 9", id="cpu:0", runnable=True, routes=("ort-cpu",)),
        ListedDevice("gpu_discrete", "", runnable=True, routes=("ort-cuda", "torch-cuda")),
        ListedDevice("npu", "", routes=(), missing_routes={"ort-vitisai": "no interpreter"}),
        ListedDevice("npu", "", runnable=True, routes=("ort-qnn",), emulated=True),
    )
    monkeypatch.setattr(init, "take_inventory", lambda _: Inventory(devices, ()))
    harness("init", "--host", "a")

    assert tomllib.loads(PROFILE.read_text()) == {"host": "a", "route": ["ort-cuda"]}
    assert "doctor --route ort-vitisai" in PROFILE.read_text()
