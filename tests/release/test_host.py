"""The host profile and the environment's variables."""

import shutil
import sys
from pathlib import Path

import pytest

from edge_harness import WorkerError, open_engine

from ..support.commands import harness, read_history
from ..support.fake_server import FakeServer
from .runs import DATA, FAST

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="It runs a shell script.")


def route(name, *options):
    ran = harness("routes", "--route", name, *options)
    return ran.status, ran.json["routes"][0]


def write_spy(name, then="exit 1"):
    """A program that leaves NAME.ran behind, with its arguments."""
    spy = Path(name).absolute()
    spy.write_text(f'#!/bin/sh\necho "$@" >> "{spy}.ran"\n{then}\n')
    spy.chmod(0o755)
    return str(spy)


def test_the_releases_profile(tiny_model):
    shutil.copytree(tiny_model, "lab/tiny-model")  # Paths start from the profile's folder.
    profile = shutil.copy(DATA / "profile.toml", "lab")
    ran = harness("accept", "--host-profile", profile, "--only", "startup")
    history = read_history("lab/results/history.jsonl")
    usual, small = (each for each in history if each["name"] == "startup")

    assert (ran.status, usual["route"], small["route"]) == (0, "ort-cpu", "cpu-small")
    assert (small["host"], small["environment"]["labels"]) == ("lab-01", {"rack": "4"})
    assert (usual["params"]["max_model_len"], small["params"]["max_model_len"]) == (1024, 256)
    assert small["environment"]["variables"]["LAB_SHELF"] == "top"
    assert small["evidence"]["plan"]["budget"]["runtime_bytes"] >= 1 << 30


def test_a_routes_table_takes_the_settings():
    for_the_whole_run = ("route ", "hardware ", "benchmarks ")
    with FakeServer() as server:
        text = (DATA / "settings.toml").read_text().replace("{url}", server.url)
        lines = [line for line in text.splitlines() if not line.startswith(for_the_whole_run)]
        table = ["[routes.own]", 'base = "ort-cpu"', f"python = '{sys.executable}'", *lines]
        Path("edge-harness.toml").write_text("\n".join(table))
        status, own = route("own")

    assert (status, own["name"], own["available"]) == (0, "own", True)


def test_an_unknown_key_is_an_error():
    Path("edge-harness.toml").write_text("zzzz = 1")
    ran = harness("routes")
    assert (ran.status, ran.json["error"]["code"]) == (2, "bad_input")


def test_a_routes_python_variable_wins_over_its_table(monkeypatch):
    Path("edge-harness.toml").write_text('[routes.my-cpu]\nbase = "ort-cpu"\npython = "./absent"')
    assert route("my-cpu")[0] == 2

    monkeypatch.setenv("EDGE_HARNESS_PYTHON_MY_CPU", sys.executable)
    status, found = route("my-cpu")
    assert (status, found["interpreter"]) == (0, sys.executable)


@posix_only
def test_the_export_variable(monkeypatch, tiny_checkpoint):
    monkeypatch.setenv("EDGE_HARNESS_PYTHON_EXPORT", write_spy("exporter"))
    ran = harness("run", "--route", "ort-cpu", "--model", tiny_checkpoint, "--prompt", "Hello")
    assert (ran.status, Path("exporter.ran").exists()) == (2, True)


@posix_only
def test_the_reference_variable(monkeypatch, tiny_checkpoint):
    monkeypatch.setenv("EDGE_HARNESS_PYTHON_REFERENCE", write_spy("judge"))
    source = ("--reference", tiny_checkpoint, "--dtype", "float32", "--max-tokens", 2)
    with FakeServer(**FAST, faults=["no_tokenize"]) as server:
        ran = harness("parity", "--url", server.url, *source)
    assert (ran.records["parity"]["outcome"], Path("judge.ran").exists()) == ("skipped", True)


@pytest.mark.skipif(
    sys.platform != "linux" or any(Path("/proc/sys/fs/binfmt_misc").glob("WSLInterop*")),
    reason="Only Linux without WSL's interop uses a launcher.",
)
def test_the_windows_launcher_variable(monkeypatch):
    write_spy("winepath", then="echo Z:/path")
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=":")
    monkeypatch.setenv("EDGE_HARNESS_WINDOWS_LAUNCHER", write_spy("launcher"))
    monkeypatch.setenv("EDGE_HARNESS_PYTHON_ORT_DML", write_spy("python.exe"))

    assert route("ort-dml")[0] == 2
    assert "python.exe" in Path("launcher.ran").read_text()


async def test_the_worker_variable_names_the_script_to_run(monkeypatch, tiny_model):
    Path("own.py").write_text(f"open({str(Path('own.ran').absolute())!r}, 'w').close()")
    monkeypatch.setenv("EDGE_HARNESS_WORKER_ORT_CPU", "own.py")

    with pytest.raises(WorkerError):
        async with open_engine(route="ort-cpu", model=tiny_model):
            pass
    assert Path("own.ran").exists()


def test_the_cache_variable(monkeypatch, tiny_model):
    monkeypatch.setenv("EDGE_HARNESS_CACHE", str(Path("elsewhere").absolute()))
    harness("plan", "--route", "ort-cpu", "--model", tiny_model)
    assert any(Path("elsewhere/inspections").iterdir())


def test_the_servers_key_variable(monkeypatch):
    with FakeServer(key="sk-not-a-real-key") as server:
        assert route("server", "--url", server.url)[0] == 2
        monkeypatch.setenv("OPENAI_API_KEY", server.key)
        assert route("server", "--url", server.url)[0] == 0
