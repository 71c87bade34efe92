"""The float32 source model in transformers, as the reference for another runtime's tokens."""

from typing import Any

import torch
import transformers

from ...service import Service, queued
from ...text.long_rope import split_at_switch
from ...wire.calls import LoadReference, Score, Scores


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
    def score(self, call: Score) -> Scores:
        """Return this model's top-1 token at each position, and the given token's logit margin."""
        scores, end = Scores([], []), 0
        # One pass uses one set of LongRoPE factors, so each side of the switch needs its own pass.
        for count in split_at_switch(len(call.prompt), len(call.tokens), rope_switch(self._model)):
            end += count
            with torch.inference_mode():
                context = torch.tensor([call.prompt + call.tokens[: end - 1]])
                output = self._model(context, use_cache=False, logits_to_keep=count)
                logits = output.logits[0, -count:]
                best, choices = logits.max(dim=-1)
                given = logits[torch.arange(count), torch.tensor(call.tokens[end - count : end])]
            scores.choices += choices.tolist()
            scores.gaps += (best - given).tolist()
        return scores
