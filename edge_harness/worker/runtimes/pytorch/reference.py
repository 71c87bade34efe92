"""The float32 source model in transformers, as the reference for another runtime's tokens."""

import itertools
import json
from typing import Any

import torch
import transformers

from ...service import Service, queued
from ...wire.calls import DescribeTokenizer, LoadReference, Score, Scores, ScoreSome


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

    @queued
    def load(self, call: LoadReference) -> None:
        torch.set_num_threads(call.threads)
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

    def _score(self, sequence: list[int], positions: list[int]) -> Scores:
        # One pass uses one set of LongRoPE factors, so each side of the switch needs its own pass.
        scores, switch = Scores([], []), rope_switch(self._model) or 0
        for _, side in itertools.groupby(positions, lambda position: position > switch):
            with torch.inference_mode():
                scored = torch.tensor(list(side))
                ids = torch.tensor(sequence[: int(scored[-1]) + 1])
                output = self._model(ids[None, :-1], use_cache=False, logits_to_keep=scored - 1)
                logits = output.logits[0]
                if len(logits) != len(scored):  # Some models disregard logits_to_keep.
                    logits = logits[scored - 1]
                best, choices = logits.max(dim=-1)
                given = logits[torch.arange(len(scored)), ids[scored]]
            scores.choices += choices.tolist()
            scores.gaps += (best - given).tolist()
        return scores
