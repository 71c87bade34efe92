"""The text engine and the plain runtime for transformers."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers

from ...service import Service, queued
from ...text.long_rope import across_switch, split_at_switch
from ...text.request import Logits
from ...text.service import WARM_UP_TOKENS, TextService
from ...wire.calls import Generate, LoadCheckpoint
from ...wire.evidence import Trace
from .devices import device_peak_bytes, open_device
from .operator_trace import observing
from .reference import load_checkpoint, rope_switch

# In these families, a step of several tokens starts from an empty state instead of the cached one.
_MAMBA_1 = ("falcon_mamba", "jamba", "mamba", "zamba")


class TorchSlot:
    def __init__(self, model: Any, device: Any) -> None:
        self._model, self._device = model, device
        self._interruption: Any = None
        # transformers renamed this argument, and its newest models silently ignore the old name.
        is_renamed = "cache" in inspect.signature(model.forward).parameters
        self._cache_name = "cache" if is_renamed else "past_key_values"
        self.reset()

    def reset(self) -> None:
        self.position = 0
        self.cache: Any = None
        if self._interruption:
            self._interruption.remove()
            self._interruption = None

    def feed(self, tokens: list[int]) -> Logits:
        if self.position and len(tokens) > 1 and self._model.config.model_type in _MAMBA_1:
            for token in tokens[:-1]:
                self.feed([token])
            tokens = tokens[-1:]
        with torch.no_grad():  # DirectML does not accept the tensors of inference_mode.
            ids = torch.tensor([tokens]).to(self._device)
            cache = {self._cache_name: self.cache}
            output = self._model(ids, **cache, use_cache=True, logits_to_keep=1)
        self.cache = output[self._cache_name]
        self.position += len(tokens)
        logits: Logits = output.logits[0, -1].cpu().float().numpy()
        return logits

    def interrupt(self) -> None:
        """Make the next module call raise. The hook is added only now, so other steps stay fast."""
        register = torch.nn.modules.module.register_module_forward_pre_hook
        self._interruption = self._interruption or register(_interrupted)


def _interrupted(*_: object) -> None:
    raise InterruptedError


class TorchText(TextService):
    packages = ("torch", "transformers", "numpy")

    @queued
    def load(self, call: LoadCheckpoint) -> Trace:
        # Load in a temporary thread. OpenMP keeps a thread pool for each live thread that used it.
        # With more threads than cores, OpenMP stops spin-waiting, which slows every step.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._load, call).result()

    def _load(self, call: LoadCheckpoint) -> Trace:
        self._device = open_device(call.provider, call.threads)
        with observing() as (trace, evidence):
            model = load_checkpoint(call.folder, call.dtype).to(self._device)
            slots = [TorchSlot(model, self._device) for _ in range(call.sequences)]
            with trace:
                slots[0].feed([0] * min(WARM_UP_TOKENS, call.chunk_tokens, call.max_length - 1))
                slots[0].feed([0])
        slots[0].reset()
        self.serve([across_switch(slot, rope_switch(model)) for slot in slots], call.chunk_tokens)
        return evidence

    def device_peak_bytes(self) -> int | None:
        return device_peak_bytes(self._device)


class TorchPlain(Service):
    packages = TorchText.packages

    @queued
    def load(self, call: LoadCheckpoint) -> Trace:
        self._device = open_device(call.provider, call.threads)
        self._chunk_tokens = call.chunk_tokens
        self._model = load_checkpoint(call.folder, call.dtype).to(self._device)
        # Force greedy search with no end-of-text token, whatever the checkpoint's config says.
        self._model.generation_config = transformers.GenerationConfig(do_sample=False)
        return Trace()

    @queued
    def generate(self, call: Generate) -> list[int]:
        # `generate` computes the KV cache again at LongRoPE's switch only for Phi models.
        tokens: list[int] = []
        for count in split_at_switch(len(call.prompt), call.count, rope_switch(self._model)):
            tokens += self._generate(call.prompt + tokens, count)
        return tokens

    def _generate(self, prompt: list[int], count: int) -> list[int]:
        """Prefill all but the last chunk of the prompt, then run transformers' `generate`."""
        step, earlier = self._chunk_tokens, TorchSlot(self._model, self._device)
        if self._model.config.model_type in _MAMBA_1:
            step = len(prompt)
        for end in range(step, len(prompt), step):
            earlier.feed(prompt[end - step : end])
            self.report_progress()
        ids = torch.tensor([prompt]).to(self._device)
        output = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            past_key_values=earlier.cache,
            max_new_tokens=count,
            streamer=self,
        )
        return list(output[0, len(prompt) :].tolist())

    def put(self, tokens: Any) -> None:
        """Report progress. `put` and `end` are the streamer interface that `generate` calls."""
        self.report_progress()

    def end(self) -> None:
        pass
