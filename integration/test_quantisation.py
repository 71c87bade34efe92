"""The dequantised reference, on what the real exporter and the real llama-quantize write."""

import json
import subprocess

import gguf
import numpy as np
import pytest

from edge_harness.models.dequantised.checkpoint import write_dequantised
from edge_harness.models.dequantised.from_onnx import FAMILIES
from edge_harness.models.model import read_model
from tests.support.commands import ROOT, python
from tests.support.models import write_checkpoint
from tests.support.quantised import GgufFile, write_gguf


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


def write_importance_matrix(path, model):
    """Give one input of each MLP's last matrix the massive activations that real models have."""
    out = gguf.GGUFWriter(path, "imatrix")
    out.add_array("imatrix.datasets", ["text"])
    out.add_uint32("imatrix.chunk_count", 1)
    out.add_uint32("imatrix.chunk_size", 1)
    for name, tensor in read_model(str(model)).weights.tensors.items():
        squares = np.ones((1, tensor.shape[-1]), np.float32)
        squares[0, 7] = 1e6 if "ffn_down" in name else 1
        out.add_tensor(f"{name}.in_sum2", squares)
        out.add_tensor(f"{name}.counts", np.ones((1, 1), np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_0", "Q5_1", "IQ4_NL"])
def test_scales_that_an_importance_matrix_chose_are_not_damage(built, tmp_path, kind):
    source = write_checkpoint(tmp_path / "source")
    importance = write_importance_matrix("imatrix.gguf", write_gguf("f16.gguf", source, "F16"))
    command = [built("llama-server") / "env/bin/llama-quantize", "--imatrix", importance]
    subprocess.run([*command, "f16.gguf", "a.gguf", kind, "1"], check=True, capture_output=True)

    def damaged():
        check, _ = write_dequantised(*map(read_model, ("a.gguf", str(source))), source, tmp_path)
        return [each.split()[0] for each in check.damaged]

    assert damaged() == []
    rows, (_, size) = (
        GgufFile("a.gguf").matrix(1, "up"),
        gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]],
    )
    rows[3, :size] = 0
    assert damaged() == ["blk.1.ffn_up.weight"]
