"""The quantisation metrics of parity, on the tiny model and real ONNX Runtime."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy

from edge_harness.errors import Unverified
from edge_harness.sessions.worker_text import WorkerEngine
from edge_harness.tasks.text.parity import references
from edge_harness.tasks.text.parity.quantisation import dequantising

from ..support.commands import harness
from ..support.quantised import OnnxFile, export_int4, write_quantisable, zero_a_sector

SHORT = ("--max-tokens=4", "--max-model-len=400")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_quantisable(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def exported(source, tmp_path_factory, forked_helpers):
    return export_int4(source, tmp_path_factory.mktemp("int4"), forked_helpers)


@pytest.fixture
def int4(exported):
    return shutil.copytree(exported, Path("int4"))


@pytest.fixture
def parity(source):
    def run(model, *options):
        ran = harness("parity", "--model", model, "--reference", source, *SHORT, *options)
        return ran.records["parity"]

    return run


def values(record):
    return {name: metric["values"][0] for name, metric in record["metrics"].items()}


def test_a_run_with_several_models_measures_each_and_ends_with_one_table(source, int4, monkeypatch):
    passes, read = [], references.SourceScorer.distributions

    async def counted(scorer, *text):
        passes.append(await read(scorer, *text))
        return passes[-1]

    monkeypatch.setattr(references.SourceScorer, "distributions", counted)
    models = ("--model", source, "--model", int4, "--reference", source)
    ran = harness("accept", *models, *SHORT, "--only=prompts,parity,memory")

    exact, quantised = (it for it in ran.json["records"] if it["name"] == "parity")
    assert (exact["outcome"], quantised["outcome"]) == ("passed", "passed")
    assert values(exact) == {"kl_source": pytest.approx(0, abs=1e-6), "top1_source": 1}
    # The source's pass is shared. The int4 model adds its weights, without and with rounding.
    original, dequantised, _ = (softmax([row.scores for row in it], axis=1) for it in passes)
    seen, evidence = values(quantised), quantised["evidence"]["quantisation"]
    cost = entropy(original, dequantised, axis=1).mean()
    assert seen["kl_source"] == pytest.approx(cost + seen["kl_dequantised"], rel=0.2)
    assert 0 < seen["kl_dequantised"] < seen["kl_source"] / 2
    assert evidence["source"]["positions"] == 191
    assert seen["kl_source"] < evidence["source"]["p99"] < evidence["source"]["max"]
    assert evidence["tensors"]["formats"]["int4"] >= 11

    assert re.search(r"type +size +peak memory +decode tok/s +KL +top-1 agreement\n", ran.stderr)
    cells = rf"{seen['kl_source']:.4f} +{seen['top1_source']:.1%}"
    assert re.search(rf"\n  int4 +ort-cpu +int4 +\d+ MiB +\d+ MiB +[\d,.]+ +{cells}\n", ran.stderr)
    assert not list(Path("cache").glob("*-dequantised"))


def test_a_fault_that_quantisation_hides_from_the_source_fails(parity, int4):
    OnnxFile(int4).scale_rope_base(0.95)
    record = parity(int4)
    assert record["outcome"] == "failed"
    assert re.findall(r"Out of bounds against ([^:]+)", record["reason"]) == [
        "the model's own dequantised weights"
    ]


def test_a_damaged_tensor_fails_and_is_named(parity, int4):
    zero_a_sector(OnnxFile(int4))
    record = parity(int4)
    assert record["outcome"] == "failed"
    assert "model.layers.1.mlp.down_proj" in record["reason"]


def test_without_a_measured_bound_the_divergence_is_only_recorded(parity, int4, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    OnnxFile(int4).scale_rope_base(0.95)
    record = parity(int4)
    assert (record["outcome"], "kl_dequantised" in record["metrics"]) == ("passed", True)
    assert "no bound" in record["evidence"]["summary"]


def test_a_check_that_could_not_be_made_does_not_pass(parity, int4, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    async def no_logits(*_):
        raise Unverified("The runtime gave no logits.")

    for owner, name, broken, reason in (
        (WorkerEngine, "distributions", no_logits, "no logits"),
        (dequantising, "write_dequantised", full_disk, "Free some disk space"),
    ):
        monkeypatch.setattr(owner, name, broken)
        record = parity(int4)
        assert (record["outcome"], reason in record["reason"]) == ("skipped", True)


def test_a_reference_that_does_not_fit_runs_layer_by_layer(parity, int4, monkeypatch, caplog):
    whole, needed = parity(int4), references.reference_bytes
    for entry in Path("cache/logits").iterdir():
        entry.write_bytes(entry.read_bytes()[:1000])  # A damaged entry is computed again.

    def too_large(checkpoint, tokens, scored, layer_by_layer=False):
        return needed(checkpoint, tokens, scored, True) if layer_by_layer else 1 << 50

    monkeypatch.setattr(references, "reference_bytes", too_large)
    in_layers = parity(int4)

    assert "layer by layer" in caplog.text
    assert in_layers["outcome"] == "passed"
    assert values(in_layers) == pytest.approx(values(whole), rel=1e-3)
    assert [np.load(it).shape for it in Path("cache/logits").iterdir()] == [(191, 257)]
