"""The harness as a new user gets it: installed in a new environment, run in an empty folder."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from edge_harness.backends.llamacpp.program import VARIABLE
from tests.support import graphs
from tests.support.commands import ROOT, harness, read_history
from tests.support.gguf_files import write_alphabet
from tests.support.task_models import picture_of, write_colour_graph

PINNED = ("--quiet", "--constraint", ROOT / "constraints.txt")
SHIPPED = ("edge_harness", "acceptance", "benchmarks")
SHORT_SWEEP = ("--prompt-tokens=16", "--gen-tokens=4", "--concurrency=1", "--runs=2")


def run(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, timeout=1800
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
    return done.stdout.decode()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in SHIPPED:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    author = ("-c", "user.name=CI", "-c", "user.email=ci@example.invalid")
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "The working tree"]):
        run("git", *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, repository)
    return next(folder.iterdir())


@pytest.fixture(scope="module")
def scripts(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--no-compile", *PINNED, f"{wheel}[ort,vision]")
    return folder / "bin"


@pytest.fixture(autouse=True)
def real_model(users_cache, monkeypatch):
    """Use the checkout's Python only for the exporter and the reference, which need PyTorch."""
    monkeypatch.delenv("EDGE_HARNESS_PYTHON_ORT_CPU")
    for helper in ("EXPORT", "REFERENCE"):
        monkeypatch.setenv(f"EDGE_HARNESS_PYTHON_{helper}", sys.executable)
        monkeypatch.delenv(f"EDGE_HARNESS_WORKER_{helper}")  # Run the wheel's own script.


def test_the_main_job_passes_from_the_wheel(scripts):
    ran = json.loads(run(scripts / "edge-harness", "accept", "--json", "-"))

    assert ran["verdicts"] == {"ort-cpu": "PASS"}
    assert ran["records"][0]["environment"]["interpreter"].startswith(str(scripts))


def test_the_examples_run(scripts):
    os.chdir(shutil.copytree(ROOT / "examples", "theirs"))
    run(scripts / "pytest", "--route", "small-context")

    outcomes = {(it["kind"], it["route"], it["outcome"]) for it in read_history()}
    assert {(kind, "small-context", "passed") for kind in ("criterion", "benchmark")} <= outcomes
    assert "8 tests collected" in run(scripts / "pytest", "--edge-with-criteria", "--collect-only")
    assert "100.0% of compute" in run(scripts / "python", "stream.py", "Name a river.")


def test_the_example_backend_needs_no_change_to_the_harness(scripts, tiny_checkpoint):
    command, route = scripts / "edge-harness", ("--route", "numpy-cpu", "--json", "-")
    assert "numpy-cpu" not in run(command, "routes")
    run(scripts / "pip", "install", *PINNED, ROOT / "examples" / "numpy-backend")

    assert json.loads(run(command, "routes", *route))["routes"][0]["available"]
    assert json.loads(run(command, "plan", *route))["admitted"]
    for job in (("accept", "--model", tiny_checkpoint), ("bench", *SHORT_SWEEP)):
        assert json.loads(run(command, *job, *route))["verdicts"] == {"numpy-cpu": "PASS"}
    answer = run(command, "run", "--chat", "--prompt", "What is the capital of France?", *route)
    assert "Paris" in json.loads(answer)["text"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_commands_work_in_an_empty_folder(
    scripts, repository, tiny_model, built, monkeypatch, source
):
    if source == "git":
        url = f"git+{repository.as_uri()}"
        run(scripts / "pip", "install", "--quiet", "--force-reinstall", "--no-deps", url)
    command, model = scripts / "edge-harness", ("--model", tiny_model)

    assert "only startup: passed" in run(command, "accept", *model, "--only", "startup")
    assert "benchmarks: PASS" in run(command, "bench", *model, *SHORT_SWEEP)
    assert "admitted" in run(command, "place", graphs.dense(), "--device", "cpu")

    monkeypatch.setenv(VARIABLE, str(built("llama-server") / "env/bin/llama-server"))
    recite = ("--model", write_alphabet("a.gguf"), "--prompt=abc", "--max-tokens=4")
    assert "defg" in run(command, "run", *recite, "--max-model-len=256")
    picture_of("green").save("leaf.png")
    classify = ("--model", write_colour_graph(Path("colours")), "--input=leaf.png")
    assert json.loads(run(command, "run", *classify, "--json=-"))["answer"]["label"] == "green"


def test_the_controller_runs_under_windows_python(wine, wheel, tiny_model, monkeypatch):
    assert harness("accept", "--model", tiny_model, "--only", "startup").status == 0
    for_windows = ("--python-platform=windows", "--python-version=3.11", "--only-binary=:all:")
    # Wine needs the older numpy, so constraints.txt does not apply.
    packages = ("--target=site", wheel, "numpy<2.3", "ml_dtypes<0.7")
    run(sys.executable, "-m", "uv", "pip", "install", "--quiet", *for_windows, *packages)
    for name in [name for name in os.environ if name.startswith("EDGE_HARNESS_")]:
        monkeypatch.delenv(name)
    start = "import site, sys; site.addsitedir('site'); from edge_harness.cli.main import main"

    def on_windows(*arguments):
        code = f"{start}; sys.exit(main())"
        return json.loads(run("wine", wine, "-c", code, *arguments, "--json", "-"))

    routes = {route["name"]: route["available"] for route in on_windows("routes")["routes"]}
    assert (routes["ort-cpu"], routes["ort-dml"]) == (True, False)
    assert "cpu" in [device["kind"] for device in on_windows("devices")["devices"]]
    placed = on_windows("place", graphs.dense("模型/m.onnx"), "--route", "ort-cpu")
    assert (placed["admitted"], placed["outputs"][0]["ok"]) == (True, True)
    assert on_windows("history", "list")["records"] == read_history()
