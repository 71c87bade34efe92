"""The float32 source model in transformers, as the judge of another runtime's tokens."""

from typing import Any

import torch
import transformers

from ...service import Service, queued


def load_checkpoint(folder: str, dtype: str = "float32") -> Any:
    config, _ = transformers.PretrainedConfig.get_config_dict(folder)
    if "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ValueError(
            "the model needs code of its own, which the harness never runs. "
            "Serve it yourself and give its --url."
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
    def load(self, folder: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self._model = load_checkpoint(folder)

    @queued
    def score(self, prompt: list[int], tokens: list[int]) -> dict[str, list[Any]]:
        """At each of `tokens`, this model's own choice and how far it ranks above the token."""
        with torch.inference_mode():
            context = torch.tensor([prompt + tokens[:-1]])
            output = self._model(context, use_cache=False, logits_to_keep=len(tokens))
            logits = output.logits[0, -len(tokens) :]
            best, choices = logits.max(dim=-1)
            given = logits[torch.arange(len(tokens)), torch.tensor(tokens)]
            return {"choices": choices.tolist(), "gaps": (best - given).tolist()}
