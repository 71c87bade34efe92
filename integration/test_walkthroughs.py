"""Run the commands of docs/walkthroughs.md, on tiny models with the names of the real ones."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from edge_harness.config.cache import CACHE_VARIABLE
from edge_harness.config.settings import DEFAULT_MODEL
from tests.support.commands import ROOT, harness
from tests.support.graphs import write_graph
from tests.support.quantised import write_gguf, write_quantisable
from tests.support.task_models import write_classifier, write_pictures

from .conftest import ENVIRONMENTS

PAGE = (ROOT / "docs/walkthroughs.md").read_text()
SECTIONS = dict(section.split("\n", 1) for section in PAGE.split("\n## ")[1:])
SMALL = """
threads = 1
max-model-len = 400
max-tokens = 16
prompt-tokens = 16
gen-tokens = 8
concurrency = 1
benchmarks = "sweep"
"""


def a_classifier_on_the_emulator(_):
    write_classifier(Path("microsoft/resnet-50"))
    write_pictures(Path("photos"), 80, labelled=False)
    return "allow-emulated = true"


def two_gguf_files(_):
    source = write_quantisable(Path(DEFAULT_MODEL))
    write_gguf(Path("Q8_0.gguf"), source, "Q8_0")
    write_gguf(Path("Q4_K_M.gguf"), source, "Q4_0")  # The gguf package cannot write K-quants.
    return SMALL


def a_graph_with_a_wrong_node(_):
    text = "(float[1,8] x) => (float[1,8] y) {{ a = Tanh(x) b = {}(a) y = Exp(b) }}"
    write_graph("original.onnx", text.format("Sigmoid"))
    write_graph("model.onnx", text.format("Relu"))
    np.savez("inputs.npz", x=np.linspace(-1, 1, 8, dtype=np.float32)[None])
    return ""


def an_export(request):
    shutil.copytree(request.getfixturevalue("tiny_model"), DEFAULT_MODEL)
    return SMALL


PREPARATIONS = {
    "Bring up a model on an NPU": a_classifier_on_the_emulator,
    "Choose a quantisation": two_gguf_files,
    "Find a wrong node": a_graph_with_a_wrong_node,
    "Guard against regressions": an_export,
}


@pytest.mark.parametrize("title", SECTIONS)
def test_a_walkthrough(title, request, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(ENVIRONMENTS / "routes"))  # `setup` is quick there.
    Path("edge-harness.toml").write_text(PREPARATIONS[title](request))
    lines = "".join(re.findall(r"```sh\n(.*?)```", SECTIONS[title], re.DOTALL)).splitlines()
    assert lines

    for program, *arguments in map(shlex.split, lines):
        if arguments[0] == "ab":  # Its verdict depends on the host.
            ran = harness(*arguments, "--max-time=2")
            assert ran.json["comparisons"], ran.stderr
        else:
            ran = harness(*arguments)
            status = 3 if "--reference original.onnx" in shlex.join(arguments) else 0
            assert (program, ran.status) == ("edge-harness", status), ran.stderr
    if title == "Find a wrong node":
        assert [fault["op"] for fault in ran.json["faults"]] == ["Relu"]
        assert Path("bug/fault-1/reproduce.py").exists()
