"""Finding and installing llama-server, and reading the output of builds for GPUs that we lack."""

import os
import sys
from pathlib import Path

import pytest

from edge_harness.backends.llamacpp.log import ServerLog
from edge_harness.backends.llamacpp.program import VARIABLE

from ...support.commands import harness
from ...support.hosts import GIB, Host

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The stand-ins are shell scripts.")

MIB = 1 << 20
VERSION = "echo 'version: 9222 (3c585b3)'"
GPUS = """echo 'Available devices:
  CUDA0: NVIDIA GeForce RTX 4060 (8188 MiB, 7000 MiB free)
  Vulkan0: AMD Radeon 890M Graphics (RADV GFX1150) (32000 MiB, 30000 MiB free)
  Vulkan1: NVIDIA GeForce RTX 4060 (8188 MiB, 7000 MiB free)'"""


def script(path, *lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(["#!/bin/sh", *lines]))
    Path(path).chmod(0o755)
    return str(Path(path).absolute())


def described(route="llamacpp-cpu", *options):
    return harness("routes", "--route", route, *options).json["routes"][0]


@pytest.fixture(autouse=True)
def own_path(isolated, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))


@pytest.fixture
def conda():
    """Stand in for conda, which is called as `conda create --yes --prefix DIR`."""
    program = script("packaged", VERSION)
    copy = f'/bin/mkdir -p "$4/bin" && /bin/cp {program} "$4/bin/llama-server"'
    script("bin/conda", 'echo "$@" >> calls', copy)


def test_the_program_is_the_first_of_variable_profile_setup_and_path(conda, monkeypatch):
    assert "edge-harness setup llamacpp-cpu" in described()["reason"]
    assert script("bin/llama-server", VERSION) == described()["interpreter"]
    assert harness("setup", "llamacpp-cpu").json["interpreter"] == described()["interpreter"]
    assert described()["interpreter"].startswith(os.environ["EDGE_HARNESS_CACHE"])
    Path("edge-harness.toml").write_text("routes.llamacpp-cpu.program = './own build'")
    assert script("own build", VERSION) == described()["interpreter"]
    monkeypatch.setenv(VARIABLE, script("named", VERSION))
    assert described()["interpreter"] == os.environ[VARIABLE]
    assert "uses another program instead" in harness("setup", "llamacpp-cpu").stderr
    [call] = Path("calls").read_text().splitlines()
    assert call.endswith("--override-channels --channel conda-forge llama.cpp=*=cpu*")


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (None, "is not a program"),
        (["echo 'GNU bash, version 5.2'"], "is not llama-server"),
        (["echo 'libcuda.so.1: cannot open shared object file'", "exit 127"], "(libcuda.so.1: "),
    ],
)
def test_a_named_program_that_does_not_work_is_never_replaced(monkeypatch, lines, said):
    script("bin/llama-server", VERSION)
    monkeypatch.setenv(VARIABLE, script("named", *lines) if lines else "./named")
    ran = harness("doctor", "--route=llamacpp-cpu")

    assert (ran.status, ran.json["routes"][0]["stopped_at"]) == (2, "runtime")
    assert (said in ran.stderr, f"Correct {VARIABLE}" in ran.stderr) == (True, True)


def test_setup_says_how_to_get_the_program_and_keeps_no_failed_install():
    assert "from Homebrew or from winget" in harness("setup", "llamacpp-cpu").stderr
    program = script("packaged", VERSION)
    copy = f'/bin/mkdir -p "$4/bin" && /bin/cp {program} "$4/bin/llama-server"'
    script("bin/micromamba", copy, "echo 'No space left on device'", "exit 1")
    ran = harness("setup", "llamacpp-cpu")

    assert (ran.status, "No space left" in ran.json["error"]["message"]) == (2, True)
    assert not described()["available"]


def test_a_gpu_route_needs_a_build_that_lists_its_gpu(monkeypatch, tmp_path):
    Host(monkeypatch, tmp_path / "root").nvml(
        "580.1", ("NVIDIA GeForce RTX 4060", (8, 9), 8 * GIB, GIB)
    )
    script("bin/llama-server", VERSION)
    assert (
        "lists no CUDA device, so it would run on the CPU" in described("llamacpp-cuda")["reason"]
    )
    assert "it needs macOS" in described("llamacpp-metal")["reason"]

    script("bin/llama-server", VERSION, GPUS)
    for route in ("llamacpp-cuda", "llamacpp-vulkan"):
        assert described(route)["device_name"] == "NVIDIA GeForce RTX 4060"
    assert "890M" in described("llamacpp-vulkan", "--device=gpu_integrated")["device_name"]


def log_of(text):
    log = ServerLog()
    for start in range(0, len(text), 7):  # A read can end anywhere in a line.
        log.feed(text[start : start + 7].encode())
    return log


@pytest.mark.parametrize(("device", "expected"), [("CUDA0", 4000 + 512 + 300), ("MTL0", 300)])
def test_device_memory_leaves_out_what_is_already_resident(device, expected):
    log = log_of(f"""
        I load_tensors: {device} model buffer size =  4000.00 MiB
        I load_tensors:    CUDA_Host model buffer size =   280.00 MiB
        I llama_kv_cache: {device} KV buffer size =   512.00 MiB
        I sched_reserve: {device} compute buffer size =   250.00 MiB
        I sched_reserve: {device} compute buffer size =   300.00 MiB
    """)
    assert log.bytes_on(device) == expected * MIB


@pytest.mark.parametrize(
    ("features", "flags", "unused"),
    [
        ("SSE3 = 1", ["avx", "avx2", "fma"], ["AVX", "AVX2"]),
        ("AVX = 1 | AVX2 = 1 | AVX512 = 0", ["avx", "avx2", "avx512f"], ["AVX512"]),
        ("AVX = 1 | AVX2 = 1", ["avx", "avx2"], []),
        ("NEON = 1 | ARM_FMA = 1", ["asimd", "asimddp"], ["DOTPROD"]),
    ],
)
def test_unused_instructions_are_those_that_only_the_processor_has(features, flags, unused):
    log = log_of(f"I system_info: n_threads = 2 | CUDA : ARCHS = 890 | CPU : {features} | \n")
    assert log.unused_instructions(flags) == unused


def test_a_models_metadata_is_not_taken_for_the_servers_address():
    log = log_of("""
        I llama_model_loader: - kv 1: general.name str = listening on http://127.0.0.1:1
        I srv  main: server is listening on http://127.0.0.1:38249
    """)
    assert log.port == 38249


def test_a_failed_assertion_is_found_in_the_middle_of_other_output():
    log = ServerLog()
    log.feed(b"D node # 3 /src/a.cpp:9: GGML_ASSERT(f(n) > 1) failed\n" + b"D node # 4\n" * 50)
    assert log.failed_assertion == "GGML_ASSERT(f(n) > 1) failed"
