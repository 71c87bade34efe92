"""The float32 source model in transformers, as the reference for another runtime's tokens."""

import gc
import itertools
import json
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from ...service import Service, queued
from ...wire.calls import (
    DescribeTokenizer,
    LoadReference,
    RoundActivations,
    Score,
    Scores,
    ScoreSome,
    WriteLogits,
)
from .layer_by_layer import load_layer_by_layer


def load_checkpoint(folder: str, dtype: str = "float32") -> Any:
    config, _ = transformers.PretrainedConfig.get_config_dict(folder)
    if "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ValueError(
            "the model needs custom code (trust_remote_code), which the harness never runs. "
            "Start a server for the model yourself, and pass the server's address with --url."
        )
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=getattr(torch, dtype, "auto"),
        use_safetensors=True,
        trust_remote_code=False,
        local_files_only=True,
    ).eval()


def rope_switch(model: Any) -> int | None:
    """Return the longest sequence that uses LongRoPE's short factors, if the model has them."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if "long_factor" not in rope:
        return None
    key = "original_max_position_embeddings"
    return int(rope.get(key) or getattr(config, key, config.max_position_embeddings))


class Reference(Service):
    packages = ("torch", "transformers")
    _model: Any = None

    @queued
    def load(self, call: LoadReference) -> None:
        torch.set_num_threads(call.threads)
        if self._model is not None:  # There is memory for only one model.
            self._model = None
            gc.collect()
        if call.layer_by_layer:
            self._model = load_layer_by_layer(call.folder, self.report_progress)
        else:
            self._model = load_checkpoint(call.folder)

    @queued
    def describe_tokenizer(self, call: DescribeTokenizer) -> str:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            call.folder, trust_remote_code=False, local_files_only=True
        )
        definition = json.loads(tokenizer.backend_tokenizer.to_str())
        for large in ("vocab", "merges"):
            definition["model"].pop(large, None)
        return json.dumps(definition)

    @queued
    def score(self, call: Score) -> Scores:
        """Return this model's top-1 token at each position, and the given token's logit margin."""
        sequence = call.prompt + call.tokens
        return self._score(sequence, list(range(len(call.prompt), len(sequence))))

    @queued
    def score_some(self, call: ScoreSome) -> Scores:
        return self._score(call.sequence, call.positions)

    @queued
    def write_logits(self, call: WriteLogits) -> None:
        with Path(call.path).open("wb") as file:
            for _, logits in self._logits(call.tokens, range(call.start, len(call.tokens))):
                logits.numpy().tofile(file)

    @queued
    def round_activations(self, call: RoundActivations) -> None:
        for name, module in self._model.named_modules():
            if name in call.blocks and isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(partial(_in_8_bits, call.blocks[name]))
            if name.endswith(("q_proj", "k_proj", "v_proj")):  # As in a float16 KV cache.
                module.register_forward_hook(lambda _module, _inputs, output: output.half().float())

    def _score(self, sequence: list[int], positions: list[int]) -> Scores:
        scores = Scores([], [])
        for tokens, logits in self._logits(sequence, positions):
            best, choices = logits.max(dim=-1)
            scores.choices += choices.tolist()
            scores.gaps += (best - logits[torch.arange(len(tokens)), tokens]).tolist()
        return scores

    def _logits(self, sequence: list[int], positions: Iterable[int]) -> Iterator[tuple[Any, Any]]:
        """Yield, for each pass, the tokens at `positions` and the logits that predict them."""
        # One pass uses one set of LongRoPE factors, so each side of the switch needs its own pass.
        switch = rope_switch(self._model) or 0
        for _, side in itertools.groupby(positions, lambda position: position > switch):
            with torch.inference_mode():
                scored = torch.tensor(list(side))
                ids = torch.tensor(sequence[: int(scored[-1]) + 1])
                output = self._model(ids[None, :-1], use_cache=False, logits_to_keep=scored - 1)
                logits = output.logits[0]
                if len(logits) != len(scored):  # Some models disregard logits_to_keep.
                    logits = logits[scored - 1]
            yield ids[scored], logits


def _in_8_bits(block: int, _module: Any, inputs: tuple[Any, ...]) -> Any:
    """Round a layer's input as the integer kernels of ONNX Runtime and llama.cpp do."""
    width = inputs[0].shape[-1]
    blocks = torch.nn.functional.pad(inputs[0], (0, -width % block)).unflatten(-1, (-1, block))
    step = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / step).round() * step).flatten(-2)[..., :width]
