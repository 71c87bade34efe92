"""Real PyTorch: its graphs, the bounds of parity, and the old release that DirectML needs."""

import asyncio
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from edge_harness import open_engine
from edge_harness.config.settings import DEFAULT_MODEL
from edge_harness.models.model import open_files
from edge_harness.routes.registry import installed_routes
from tests.support.commands import harness
from tests.support.graphs import place, refusal_codes

pytestmark = pytest.mark.usefixtures("forked_torch")

DIRECTML_ON_THE_CPU = """
import torch
device_count = lambda: 1
device_name = lambda index: "AMD Radeon(TM) 890M Graphics"
device = lambda index: torch.device("cpu")
"""


class Detector(torch.nn.Module):
    def __init__(self, sign=1):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.sign = torch.nn.Linear(8, 4), sign

    def forward(self, image):
        boxes = self.layer(image)
        return boxes, boxes.sigmoid() * self.sign


def export(path, sign=1, dtype=torch.float32):
    example, free = torch.ones(2, 8, dtype=dtype), [{0: torch.export.Dim("batch")}]
    program = torch.export.export(Detector(sign).to(dtype), (example,), dynamic_shapes=free)
    torch.export.save(program, path)
    return path


def test_an_exported_program_is_placed_and_each_output_is_checked():
    export("right.pt2")
    export("wrong.pt2", sign=-1, dtype=torch.float16)

    unset = place("right.pt2", route="torch-cpu")
    assert (unset.status, "--dim image:0=N" in unset.json["error"]["message"]) == (2, True)
    ran = harness("place", "wrong.pt2", "--device=cpu", "--dim=image:0=3", "--reference=right.pt2")
    assert (ran.json["route"], ran.json["graph"]["format"]) == ("torch-cpu", "pt:fp16")
    assert (ran.json["placement"]["fraction"], ran.json["placement"]["basis"]) == (1, "compute")
    assert ([output["ok"] for output in ran.json["outputs"]], ran.status) == ([True, False], 3)
    on_onnx_runtime = place("right.pt2", "--dim=image:0=3", route="ort-cpu")
    assert refusal_codes(on_onnx_runtime) == ["weight_format_unsupported"]


def test_a_program_that_returns_transformers_own_class_loads(tiny_checkpoint):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint, use_cache=False)
    program = torch.export.export(model, (torch.zeros(1, 4, dtype=torch.long),))
    torch.export.save(program, "decoder.pt2")
    ran = place("decoder.pt2", route="torch-cpu")
    assert (ran.status, [each["name"] for each in ran.json["outputs"]]) == (0, ["logits"])


def test_torchscript_takes_its_inputs_from_a_file():
    torch.jit.save(torch.jit.trace(Detector(), torch.ones(2, 8)), "traced.pt")
    np.savez("x.npz", anything=np.ones((2, 8), np.float32))

    assert "--inputs" in place("traced.pt", route="torch-cpu").json["error"]["message"]
    ran = place("traced.pt", "--inputs", "x.npz", "--format", "pt:fp32", route="torch-cpu")
    assert (ran.status, ran.json["placement"]["basis"]) == (0, "compute")


def test_weights_alone_are_not_a_graph():
    torch.save(Detector().state_dict(), "weights.pt")
    ran = place("weights.pt", route="torch-cpu")
    assert (ran.status, "has no graph" in ran.json["error"]["message"]) == (2, True)


async def test_a_cancel_interrupts_a_prefill(tiny_checkpoint):
    whole = {"max_num_batched_tokens": 4096, "threads": 1}
    async with open_engine(route="torch-cpu", model=tiny_checkpoint, **whole) as engine:
        stream = await engine.submit([1] * 4000, max_tokens=8)
        await asyncio.sleep(0.01)
        await stream.cancel()
        following = await (await engine.submit("Hello", max_tokens=4, ignore_eos=True)).finish()

    assert (stream.usage.finish_reason, stream.token_ids) == ("cancelled", [])
    assert len(following.token_ids) == 4


@pytest.mark.parametrize(("dtype", "wrong"), [("bfloat16", False), ("bfloat16", True)])
def test_a_wrong_rope_theta_fails_parity(tmp_path, dtype, wrong):
    """The float32 bounds are even tighter. tests/acceptance covers float32."""
    model = shutil.copytree(open_files(DEFAULT_MODEL).fetch(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["rope_theta"] /= 10 if wrong else 1
    (model / "config.json").write_text(json.dumps(config))
    models = ("--model", model, "--reference", DEFAULT_MODEL, "--dtype", dtype)
    ran = harness("parity", "--route=torch-cpu", *models, "--max-tokens=16", "--max-model-len=128")

    parity = ran.records["parity"]
    assert {each["first_divergence"] for each in parity["evidence"]["path"]} == {None}
    assert parity["outcome"] == ("failed" if wrong else "passed")
    assert ("Out of bounds" in (parity["reason"] or ""), ran.status) == (wrong, 3 * wrong)


def test_the_directml_worker_runs_on_torch_2_4(built, monkeypatch, tiny_checkpoint):
    """The fake torch_directml returns the CPU device, so placement must fail."""
    Path("torch_directml.py").write_text(DIRECTML_ON_THE_CPU)
    python, variables = str(built("torch-2.4") / "bin/python"), {"PYTHONPATH": str(Path.cwd())}
    here = replace(
        installed_routes()["torch-dml"], systems=("Linux",), python=python, env=variables
    )
    monkeypatch.setitem(installed_routes(), "torch-dml", here)
    options = ("--dtype=float32", "--threads=1", "--max-tokens=8")
    ran = harness("accept", "--route", "torch-dml", "--model", tiny_checkpoint, *options)

    outcomes = {name: record["outcome"] for name, record in ran.records.items()}
    assert [outcomes[name] for name in ("startup", "cancellation", "parity")] == ["passed"] * 3
    assert (outcomes["placement"], ran.records["placement"]["evidence"]["fraction"]) == (
        "failed",
        0,
    )
    assert "GPU's own" in ran.records["memory"]["reason"]
    assert ran.records["startup"]["environment"]["versions"]["runtime"]["torch"].startswith("2.4.1")
