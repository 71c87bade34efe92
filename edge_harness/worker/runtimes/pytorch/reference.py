"""The float32 source model in transformers, as the reference for another runtime's tokens."""

from typing import Any

import torch
import transformers

from ...service import Service, queued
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


class Reference(Service):
    packages = ("torch", "transformers")

    @queued
    def load(self, call: LoadReference) -> None:
        torch.set_num_threads(call.threads)
        self._model = load_checkpoint(call.folder)

    @queued
    def score(self, call: Score) -> Scores:
        """Return this model's top-1 token at each position, and the given token's logit margin."""
        with torch.inference_mode():
            context = torch.tensor([call.prompt + call.tokens[:-1]])
            output = self._model(context, use_cache=False, logits_to_keep=len(call.tokens))
            logits = output.logits[0, -len(call.tokens) :]
            best, choices = logits.max(dim=-1)
            given = logits[torch.arange(len(call.tokens)), torch.tensor(call.tokens)]
            return Scores(choices.tolist(), (best - given).tolist())
