"""The dequantised reference, on each family that the exporter writes."""

import json

import pytest

from edge_harness.models.dequantised.from_onnx import FAMILIES
from tests.support.commands import ROOT, python


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dequantised")
    ran = python("-m", "integration.families.dequantised", folder, cwd=ROOT)
    assert ran.status == 0, ran.stderr[-2000:]
    return json.loads((folder / "seen.json").read_text())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_dequantised_weights_explain_an_exports_logits(families, family):
    seen = families[family]
    assert (seen["damaged"], seen["not_checked"]) == ([], None)
    assert seen["export"] < seen["source"] / 4
    assert seen["in_layers"] < 1e-5
