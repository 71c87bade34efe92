"""The acceptance of the default model's two common quantisations on llama.cpp."""

import re

from edge_harness.backends.llamacpp.program import VARIABLE
from edge_harness.config.settings import DEFAULT_MODEL
from tests.support.commands import harness

CONTEXT = 2304  # The longest of the twelve prompts just fits.


def test_both_pass_every_criterion_and_end_in_one_table(built, monkeypatch):
    folder = built("llama-server")
    monkeypatch.setenv(VARIABLE, str(folder / "env/bin/llama-server"))
    models = ("--model", folder / "Q8_0.gguf", "--model", folder / "Q4_K_M.gguf")
    ran = harness("accept", *models, "--reference", DEFAULT_MODEL, "--max-model-len", CONTEXT)
    print(ran.stderr)

    criteria = [it for it in ran.json["records"] if it["kind"] == "criterion"]
    assert ([it["outcome"] for it in criteria], ran.status) == (["passed"] * 12, 0)
    fine, coarse = (it["metrics"] for it in criteria if it["name"] == "parity")
    assert fine["kl_source"]["values"] < coarse["kl_source"]["values"]
    for dtype, metrics in (("q8_0", fine), ("q4_k_m", coarse)):
        [kl], [top1] = (metrics[name]["values"] for name in ("kl_source", "top1_source"))
        assert re.search(rf"{dtype} +\d+ MiB +\d+ MiB +[\d,.]+ +{kl:.4f} +{top1:.1%}\n", ran.stderr)
