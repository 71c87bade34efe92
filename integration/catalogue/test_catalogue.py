"""Run each fault and each control through the commands that a user would run."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from edge_harness.config.cache import cache_folder
from tests.conftest import USERS_CACHE
from tests.support.commands import ROOT, harness
from tests.support.quantised import GgufFile, OnnxFile, export_int4, write_gguf, write_quantisable

from . import exports, graphs, quantised, runtimes, servers, speech, tasks  # noqa: F401 - importing lists their faults
from .entries import FAULTS

CONTROLS = {fault.control: fault.kind for fault in FAULTS}


@pytest.fixture(scope="module")
def quantisable(tmp_path_factory):
    return write_quantisable(tmp_path_factory.mktemp("quantisable"))


@pytest.fixture(scope="module")
def int4_export(quantisable, tmp_path_factory, forked_helpers):
    return export_int4(quantisable, tmp_path_factory.mktemp("int4"), forked_helpers)


@pytest.fixture
def check(tiny_model, tiny_checkpoint, quantisable, built, monkeypatch, request):
    """Return a function that applies a change, and returns the outcome."""

    def parity(model):
        return outcome_of(harness("parity", "--model", model, "--reference", tiny_checkpoint))

    def export(change):
        change(edited := exports.Export(shutil.copytree(tiny_model, Path("export"))))
        edited.save()
        return parity(edited.folder)

    def quantised_parity(file):
        files = ("--model", file.path, "--reference", quantisable)
        return outcome_of(harness("parity", *files, "--max-tokens=16", "--max-model-len=400"))

    def int4(change):
        folder = shutil.copytree(request.getfixturevalue("int4_export"), Path("int4"))
        change(file := OnnxFile(folder))
        return quantised_parity(file)

    def gguf(change):
        program = built("llama-server") / "env/bin/llama-server"
        monkeypatch.setenv("EDGE_HARNESS_LLAMA_SERVER", str(program))
        change(file := GgufFile(write_gguf(Path("model.gguf"), quantisable)))
        return quantised_parity(file)

    def runtime(change):
        script = Path(runtimes.__file__).with_name("worker_script.py")
        monkeypatch.setenv("EDGE_HARNESS_WORKER_ORT_CPU", str(script))
        monkeypatch.setenv("PYTHONPATH", str(ROOT))
        monkeypatch.setenv("CATALOGUE_PATCH", change.__name__)
        return parity(tiny_model)

    def graph(change):
        change(network := graphs.Network())
        np.savez("image.npz", image=network.image)
        files = (
            "--model",
            network.save("new.onnx"),
            "--reference",
            graphs.Network().save("source.onnx"),
        )
        return outcome_of(harness("parity", *files, "--inputs", "image.npz"))

    def server(change):
        return outcome_of(change())

    def task(change):
        (exported := USERS_CACHE / "exports").mkdir(parents=True, exist_ok=True)
        cache_folder().mkdir(exist_ok=True)
        (cache_folder() / "exports").symlink_to(exported)  # Export each real model once.
        ran = harness("accept", *change(), "--only", "accuracy")
        print(ran.records["accuracy"]["evidence"]["summary"])  # A crash has no scores.
        return outcome_of(ran)

    kinds = {each.__name__: each for each in (export, int4, gguf, runtime, graph, server, task)}
    return lambda kind, change: kinds[kind](change)


def outcome_of(ran):
    """A crash of the harness, or of the fault's own code, does not count as a catch."""
    failures = [
        it for it in ran.json["records"] if it["outcome"] == "failed" and it["kind"] != "run"
    ]
    print(*(it["reason"] for it in ran.json["records"] if it["reason"]), sep="\n")
    assert ran.status in (0, 3)
    assert not any("Traceback" in it["reason"] for it in failures)
    if ran.status and not failures and "sweep" in ran.records:
        return "unverified" if ran.records["sweep"]["metrics"] else "no sample"
    return "failed" if failures else "unverified" if ran.status else "passed"


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_a_fault(check, fault):
    assert check(fault.kind, fault.inject) == fault.outcome


@pytest.mark.parametrize("control", CONTROLS, ids=lambda control: control.__name__)
def test_an_honest_control_passes(check, control):
    assert check(CONTROLS[control], control) == "passed"


def test_every_file_of_faults_is_in_the_catalogue_and_in_the_docs():
    page = (ROOT / "docs" / "faults.md").read_text()
    files = [it for it in Path(__file__).parent.glob("*.py") if "\n@fault(" in it.read_text()]
    counts = Counter(fault.inject.__module__.rpartition(".")[2] for fault in FAULTS)

    assert [it.name for it in files if f"| `{it.name}` | {counts[it.stem]} |" not in page] == []
    assert f"All {len(CONTROLS)} controls pass" in page


def test_the_docs_state_the_share_caught_and_name_what_is_missed():
    page = (ROOT / "docs" / "faults.md").read_text()
    missed = [str(fault) for fault in FAULTS if fault.outcome == "passed"]

    assert len(missed) <= 0.05 * len(FAULTS)
    assert f"{len(FAULTS) - len(missed)} of its {len(FAULTS)} faults" in page
    assert all(f"`{name}`" in page for name in missed)
