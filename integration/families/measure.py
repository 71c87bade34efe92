"""Measure each family's real cache, and try each export, in one process that imports torch.

Usage: python -m integration.families.measure FOLDER [FAMILY or CLASS ...]
"""

import gc
import json
import re
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import onnxruntime_genai
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from edge_harness.models.exported import read_exported
from edge_harness.models.files import Folder
from edge_harness.worker.runtimes.ort.decoder import Decoder, GrowingSlot
from edge_harness.worker.runtimes.ort.export import run_builder
from edge_harness.worker.runtimes.pytorch.text import TorchSlot
from edge_harness.worker.wire.calls import ExportDecoder
from tests.support.models import write_tokenizer

from .tiny import build, tiny_config

LENGTHS = (8, 16)
CHUNKED = ("ergo", "falcon_mamba", "jamba", "mamba", "nemotron_h")
CACHE_OUTPUTS = ("past_key_values", "cache", "cache_params", "state", "mems", "past_buckets_states")


def cached_values(value, seen):
    """Count the floats in every tensor that `value` refers to."""
    if id(value) in seen or isinstance(value, type | transformers.PretrainedConfig):
        return 0
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        return value.numel() if value.is_floating_point() else 0
    if not isinstance(value, dict | list | tuple):
        value = getattr(value, "__dict__", {})
    parts = value.values() if isinstance(value, dict) else value
    return sum(cached_values(part, seen) for part in parts)


def filled_cache(model, length):
    given = {}
    if model.config.model_type == "recurrent_gemma":  # It fills a cache, but does not return it.
        given["past_key_values"] = transformers.DynamicCache(config=model.config)
    output = model(torch.full((1, length), 5), use_cache=True, logits_to_keep=1, **given)
    caches = (*given.values(), *map(output.get, CACHE_OUTPUTS))
    return next((it for it in caches if it is not None), None)


def windows_of(cache):
    layers = getattr(cache, "layers", ())
    return sorted(it.sliding_window for it in layers if getattr(it, "is_sliding", False))


def worker_keeps_cache(model):
    """Return whether the worker's second step continues the cache of its first step."""
    slot = TorchSlot(model, "cpu")
    try:
        slot.feed([5, 5])
        first = slot.cache
        slot.feed([5, 5])
    except Exception:
        return False
    return first is not None and slot.cache is first


def measure_cache(family):
    config = tiny_config(transformers.CONFIG_MAPPING[family])
    if family.startswith("musicgen"):  # The auto class does not take the decoder's config.
        model = build(config, getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]))
    else:
        model = build(config)
    config = json.loads(model.config.to_json_string())
    caches = [filled_cache(model, length) for length in LENGTHS]
    short, long = (cached_values(cache, set()) for cache in caches)
    head_dim = getattr(type(model.config.get_text_config()), "head_dim", None)
    growth = (long - short) / (LENGTHS[1] - LENGTHS[0])
    return {
        "config": config,
        "values_per_token": growth,
        "state_values": short - growth * LENGTHS[0],
        "windows": windows_of(caches[0]),
        "worker_runs_it": worker_keeps_cache(model),
        "default_head_dim": head_dim if isinstance(head_dim, int) else None,
    }


def chunking_error(family):
    """Return how far the logits move when the worker gets a prompt in two chunks instead of one."""
    torch.manual_seed(0)
    config = tiny_config(transformers.CONFIG_MAPPING[family])
    model, prompt = transformers.AutoModelForCausalLM.from_config(config).eval(), [*range(5, 14)]
    whole, chunked = TorchSlot(model, "cpu"), TorchSlot(model, "cpu")
    chunked.feed(prompt[:6])
    return float(abs(whole.feed(prompt) - chunked.feed(prompt[6:])).max())


def exportable_classes():
    """Return the classes of transformers that the builder's source names."""
    builder = Path(onnxruntime_genai.__file__).with_name("models") / "builder.py"
    named = set(re.findall(r'"(\w+For(?:CausalLM|ConditionalGeneration))"', builder.read_text()))
    return sorted(name for name in named if hasattr(transformers, name))


def try_export(name, folder):
    """Save a tiny checkpoint, export it, and run one step with the inputs that the worker gives."""
    kind = getattr(transformers, name)
    config = tiny_config(
        kind.config_class,
        max_position_embeddings=256,
        original_max_position_embeddings=256,
        depth=1,
    )
    build(config, kind._from_config).save_pretrained(folder / name)
    checkpoint, output = write_tokenizer(folder / name), folder / "exports" / name
    return {"export": attempt(export_and_run, checkpoint, output)}


def export_and_run(checkpoint, output):
    run_builder(ExportDecoder(str(checkpoint), str(output), "fp32", "cpu"))
    exported = read_exported(Folder(output))
    session, layout = onnxruntime.InferenceSession(exported.graph), exported.layout
    decoder = Decoder(session, None, SimpleNamespace(layout=layout, max_length=16))
    GrowingSlot(decoder).feed([5, 5])
    return {}


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"[:300]}


def main(folder, *names):
    gc.set_threshold(200_000)  # Otherwise Python scans all of transformers again and again.
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    families = [it for it in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if it in names or not names]
    classes = [it for it in exportable_classes() if it in names or not names]
    truth = {
        "caches": {family: attempt(measure_cache, family) for family in families},
        "chunking": {family: chunking_error(family) for family in CHUNKED if family in families},
        "exports": {name: attempt(try_export, name, Path(folder)) for name in classes},
    }
    Path(folder, "truth.json").write_text(json.dumps(truth))


if __name__ == "__main__":
    main(*sys.argv[1:])
