"""Which architectures onnxruntime-genai's builder exports in a form that the worker runs."""

import re

from ...models.checkpoint import Checkpoint
from ...planning.support import UNCHECKED, Support
from ...routes.interpreters.interpreter import Interpreter
from ..support import read_source, transformers_families, transformers_support

_PER_LAYER_ROPE = "the builder cannot read its RoPE settings, which differ between layers"
_PER_LAYER_HEADS = "its layers have KV caches of different shapes"
_IMAGE_POSITIONS = "its export takes three-dimensional positions"
# The builder lists these classes, but fails on them or writes a graph that the worker cannot run.
_PROBLEMS = {
    "Gemma3ForCausalLM": _PER_LAYER_ROPE,
    "Gemma3ForConditionalGeneration": _PER_LAYER_ROPE,
    "Gemma4ForConditionalGeneration": _PER_LAYER_HEADS,
    "Gemma4UnifiedForConditionalGeneration": _PER_LAYER_HEADS,
    "PhiMoEForCausalLM": "the builder exports it only for CUDA, in int4",
    "Qwen2_5_VLForConditionalGeneration": _IMAGE_POSITIONS,
    "Qwen3VLForConditionalGeneration": _IMAGE_POSITIONS,
    "SmolLM3ForCausalLM": "the builder fails on its attention layers",
    "WhisperForConditionalGeneration": "its export needs the output of an encoder",
}
_ROPE_TYPES = ("default", "linear", "yarn")
_OWN_ROPE_TYPES = {
    # For Llama, the builder ignores other types. "dynamic" has no effect within the context limit.
    "LlamaForCausalLM": ("default", "llama3", "dynamic"),
    "Phi3ForCausalLM": ("default", "longrope", "su", "yarn"),
    "HunYuanDenseV1ForCausalLM": ("default", "dynamic"),
}


def export_support(exporter: Interpreter | None, checkpoint: Checkpoint) -> Support:
    builder = read_source(exporter, "onnxruntime_genai/models/builder.py")
    if not (classes := re.findall(r'config\.architectures\[0\] == "(\w+)"', builder)):
        return UNCHECKED
    kind, in_torch = checkpoint.kind, transformers_support(exporter, checkpoint)
    # The builder loads the checkpoint with transformers.
    if in_torch.refusal and kind.family not in transformers_families(exporter, table=""):
        return in_torch
    if not (problem := _problem(checkpoint, classes)):
        return Support(True, f"onnxruntime-genai's builder supports {kind}.")
    remedy = in_torch.remedy or "Choose --route torch-cpu."
    return Support(False, f"{kind} cannot be exported for ONNX Runtime: {problem}.", remedy)


def _problem(checkpoint: Checkpoint, classes: list[str]) -> str | None:
    kind = checkpoint.kind
    if not kind.classes:
        return 'its config.json has no "architectures"'
    if (name := kind.classes[0]) not in classes:
        return "onnxruntime-genai's builder does not support it"
    if checkpoint.architecture.linear_layers and checkpoint.architecture.is_cache_known:
        return "it has convolution or recurrent layers, and the harness passes only a KV cache"
    if kind.rope_type not in _OWN_ROPE_TYPES.get(name, _ROPE_TYPES):
        return f'the builder does not support RoPE of type "{kind.rope_type}" for it'
    return _PROBLEMS.get(name)
