"""Export a tiny random model of each family in int4, and compare it with its dequantised weights.

python -m integration.families.dequantised FOLDER      writes FOLDER/seen.json
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import torch
import transformers

from edge_harness.models.dequantised.checkpoint import write_dequantised
from edge_harness.models.dequantised.from_onnx import FAMILIES
from edge_harness.models.model import read_model
from edge_harness.worker.runtimes.ort.decoder import Decoder, GrowingSlot
from edge_harness.worker.runtimes.ort.export import run_builder
from edge_harness.worker.runtimes.pytorch.layer_by_layer import load_layer_by_layer
from edge_harness.worker.runtimes.pytorch.reference import load_checkpoint
from edge_harness.worker.wire.calls import ExportDecoder
from tests.support.models import write_tokenizer

from .tiny import tiny_config

TOKENS = [*range(5, 45)]


def write_source(family, folder):
    sizes = {"intermediate_size": 96, "query_pre_attn_scalar": 32}
    sizes |= dict.fromkeys(("max_position_embeddings", "original_max_position_embeddings"), 256)
    kind = transformers.CONFIG_MAPPING[family]
    entries = tiny_config(kind, **sizes).to_dict() | {"num_hidden_layers": 2}
    entries.pop("layer_types", None)
    config = kind.from_dict(entries)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():  # Norms and biases must differ from each other too.
        weight.data += torch.randn_like(weight) * 0.1
    model.to(torch.bfloat16).save_pretrained(folder)
    return write_tokenizer(folder)


def last_logits(model):
    with torch.inference_mode():
        return model(torch.tensor([TOKENS]), use_cache=False).logits[0, -1].numpy()


def measure(family, folder):
    source, export, own = (folder / name for name in ("source", "export", "own"))
    run_builder(ExportDecoder(str(write_source(family, source)), str(export), "int4", "cpu"))
    own.mkdir()
    model = read_model(str(export))
    check, _ = write_dequantised(model, read_model(str(source)), source, own)
    session = onnxruntime.InferenceSession(model.weights.graph)
    decoder = Decoder(session, None, SimpleNamespace(layout=model.weights.layout, max_length=64))
    logits = {"export": GrowingSlot(decoder).feed(TOKENS)}
    logits["source"] = last_logits(load_checkpoint(str(source)))
    logits["in_layers"] = last_logits(load_layer_by_layer(str(own), lambda: None))
    expected = last_logits(load_checkpoint(str(own)))
    errors = {name: float((it - expected).std() / expected.std()) for name, it in logits.items()}
    return vars(check) | errors


if __name__ == "__main__":
    root = Path(sys.argv[1])
    seen = {family: measure(family, root / family) for family in FAMILIES}
    (root / "seen.json").write_text(json.dumps(seen))
