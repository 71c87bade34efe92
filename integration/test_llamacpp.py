"""The llama.cpp routes on a real llama-server: on the CPU, and with Vulkan on lavapipe."""

import asyncio
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from edge_harness import WorkerError, open_engine
from edge_harness.backends.llamacpp.program import VARIABLE
from edge_harness.backends.server.http import KEY_VARIABLE, fetch
from tests.support.commands import eventually, harness, harness_process, is_alive
from tests.support.gguf_files import VOCABULARY, WIDTH, write_alphabet
from tests.support.stand_in_hub import REPO, serving_hub

SMALL = ("--threads=1", "--max-model-len=256")
RECITE = ("run", "--prompt=abc", "--max-tokens=4", *SMALL)


@pytest.fixture(autouse=True)
def program(isolated, built, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(path := built("llama-server") / "env/bin/llama-server"))
    return path


@pytest.fixture
def wrap(program, monkeypatch):
    """Return a function that makes the program a script, which runs a line before the server."""

    def use(line):
        Path("wrapper").write_text(f'#!/bin/sh\n{line}\n"{program}" "$@"\n')
        Path("wrapper").chmod(0o755)
        monkeypatch.setenv(VARIABLE, "./wrapper")

    return use


def servers_under(pid=None):
    descendants = psutil.Process(pid).children(recursive=True)
    return [each for each in descendants if is_alive(each) and each.name() == "llama-server"]


def test_setup_installs_a_program_that_passes_doctor(set_up_once, monkeypatch):
    monkeypatch.setenv(VARIABLE, set_up_once("llamacpp-cpu"))
    ran = harness("doctor", "--route=llamacpp-cpu", "--threads=1")
    assert "8 correct tokens; 100.0% of compute on CPU" in ran.stderr
    assert ran.status == 0


def test_a_split_model_from_the_hub_runs_and_then_needs_no_hub(monkeypatch, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    write_alphabet(folder / "tiny-Q4_0.gguf", "Q4_0", split_max_tensors=8)
    write_alphabet(folder / "tiny-Q8_0.gguf")
    with serving_hub(folder, monkeypatch):
        assert harness_process(*RECITE, "--model", f"{REPO}:Q4_0").json["text"] == "defg"

    assert len(list((tmp_path / "hub").rglob("*.gguf"))) == 3
    assert harness_process(*RECITE, "--model", f"{REPO}:Q4_0").json["text"] == "defg"


def test_another_quantisation_or_cache_type_in_the_same_file_is_another_series():
    cell = ("--prompt-tokens=8", "--gen-tokens=8", "--benchmarks=sweep", "--runs=3", *SMALL)
    cell += ("--concurrency=1",)
    seen = []
    for kind, options in (("Q8_0", ()), ("Q4_0", ()), ("Q4_0", ("--kv-dtype=q8_0",))):
        ran = harness("bench", "--model", write_alphabet("a.gguf", kind), *cell, *options)
        params = ran.json["records"][0]["params"]
        seen.append((ran.status, params["dtype"], params.get("kv_dtype")))
        assert {it["ratio"] for it in harness("compare").json["comparisons"]} == {None}
    assert seen == [(0, "q8_0", None), (0, "q4_0", None), (0, "q4_0", "q8_0")]


def test_memory_that_the_plan_does_not_know_of_fails(wrap):
    options = ("accept", "--only=memory", "--model", write_alphabet("a.gguf"), *SMALL)
    assert harness(*options).status == 0
    wrap('[ "$#" -gt 1 ] && set -- "$@" --parallel 32 --ctx-size 65536')
    assert "The peak is over the budget" in harness(*options).records["memory"]["reason"]


async def test_the_server_is_on_loopback_and_takes_only_its_own_key(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "the-key-of-another-server")
    monkeypatch.setenv("LLAMA_ARG_API_PREFIX", "/elsewhere")
    async with open_engine(model=write_alphabet("a.gguf"), threads=1) as engine:
        [server] = servers_under()
        listening = [it.laddr.ip for it in server.net_connections() if it.status == "LISTEN"]
        url, body = engine.server.api / "completions", {"prompt": "a", "max_tokens": 1}
        statuses = [(await fetch(url, 60, body, key_for))[0] for key_for in (None, url)]
        key, commands = server.environ()["LLAMA_API_KEY"], server.cmdline()
        commands += server.parent().cmdline()

    assert (listening, statuses) == (["127.0.0.1"], [401, 200])
    assert key != "the-key-of-another-server"
    assert key not in " ".join(commands)
    assert not server.is_running()


@pytest.mark.parametrize(
    ("changes", "said"),
    [({}, "admitted, and ready"), ({"family": "novel"}, "a.gguf exited with status 1")],
)
def test_a_load_is_reported_and_recorded_without_the_key(wrap, changes, said):
    wrap('echo "$LLAMA_API_KEY" | tee -a keys')
    ran = harness(
        "accept", "--only=startup", "--model", write_alphabet("a.gguf", **changes), *SMALL
    )

    assert (ran.status, said in ran.stderr) == (2 if changes else 0, True), ran.stderr
    written = ran.stdout + ran.stderr + Path("edge-history.jsonl").read_text()
    assert {key in written for key in Path("keys").read_text().split()} == {False}
    assert not servers_under()


def test_a_failed_assertion_in_llama_cpp_is_shown():
    model = write_alphabet("a.gguf", entries={"llama.context_length": 1})
    ran = harness("run", "--prompt=a", "--threads=1", "--model", model)
    assert (ran.status, "GGML_ASSERT" in ran.stderr) == (2, True), ran.stderr


async def test_a_server_that_dies_is_reported_with_the_cause():
    async with open_engine(model=write_alphabet("a.gguf"), threads=1) as engine:
        servers_under()[0].kill()
        assert await asyncio.to_thread(eventually, lambda: not engine.is_usable, 60)
        with pytest.raises(WorkerError, match="Killed by signal 9"):
            await engine.raise_if_lost()


def test_a_server_that_never_loads_is_stopped(wrap):
    wrap('[ "$#" -gt 1 ] && exec sleep 600')
    before = set(psutil.Process().children(recursive=True))
    ran = harness(*RECITE, "--model", write_alphabet("a.gguf"), "--load-timeout=0.5")

    assert (ran.status, "did not load within --load-timeout" in ran.stderr) == (2, True)
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL", "wrapped", "with the supervisor"])
def test_no_server_outlives_the_harness(how, wrap):
    if how == "wrapped":
        wrap("")
    model = write_alphabet("a.gguf", entries={"llama.context_length": 32768})
    endless = ("--prompt=a", "--max-tokens=32000", "--max-model-len=32768", "--threads=1")
    command = [sys.executable, "-m", "edge_harness", "run", "--model", model, *endless]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as controller:
        assert controller.stdout.read(3) == b"bcd"
        [server], started = (
            servers_under(controller.pid),
            psutil.Process(controller.pid).children(True),
        )
        if how == "with the supervisor":
            controller.send_signal(signal.SIGSTOP)  # So that it cannot clean up.
            server.parent().kill()
        controller.send_signal(getattr(signal, how, signal.SIGKILL))
        controller.communicate()

    assert eventually(lambda: not any(map(is_alive, started)), 60)


LAYER, OUTPUT = 7 * WIDTH * WIDTH, VOCABULARY * WIDTH


@pytest.mark.parametrize(
    ("kind", "options", "share", "status"),
    [
        ("F32", (), 1, 0),
        ("F32", ("--gpu-layers=2",), (LAYER + OUTPUT) / (3 * LAYER + OUTPUT), 3),
        ("F32", ("--gpu-layers=0",), 0, 3),
        # Vulkan has no kernels for this type, though llama.cpp reports every layer as offloaded.
        ("TQ2_0", (), 0, 3),
    ],
)
def test_placement_on_vulkan_is_the_share_that_ran_there(built, kind, options, share, status):
    driver = next((built("lavapipe") / "share/vulkan/icd.d").glob("*.json"))
    Path("edge-harness.toml").write_text(f"""
        [routes.llamacpp-vulkan.env]
        VK_DRIVER_FILES = '{driver}'
        # lavapipe is slow to optimise shaders, and to compile those of flash attention.
        GALLIVM_PERF = 'nopt'
        LLAMA_ARG_FLASH_ATTN = 'off'
    """)
    ran = harness(
        *("accept", "--only=placement", "--route=llamacpp-vulkan", *options, *SMALL),
        *(
            "--model",
            write_alphabet("a.gguf", kind, layers=3),
            "--allow-emulated",
            "--emulated-text",
        ),
    )

    seen = ran.records["placement"]["evidence"]
    assert (seen["fraction"], seen["basis"]) == (pytest.approx(share, abs=0.005), "compute")
    assert (ran.status, seen["emulated"]) == (status, True)
