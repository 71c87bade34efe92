"""The text engine on onnxruntime-genai, for folders that a vendor prepared for its device.

The folder's genai_config.json chooses the provider. The harness overrides the thread count.
"""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as genai

from ...service import queued
from ...text.long_rope import across_switch
from ...text.plain import PlainService
from ...text.request import Logits
from ...text.service import WARM_UP_TOKENS, TextService
from ...wire.calls import LoadGenai
from ...wire.evidence import Evidence
from . import xrt
from .profile import read_kernels


class GenaiSlot:
    def __init__(self, model: genai.Model, search: dict[str, Any], end_of_text: list[int]) -> None:
        self._model, self._search, self._end_of_text = model, search, end_of_text
        self.reset()

    def reset(self) -> None:
        self.position = 0
        self._best = -1
        self.generator: genai.Generator | None = None

    def start(self) -> genai.Generator:
        parameters = genai.GeneratorParams(self._model)
        parameters.set_search_options(**self._search)
        self.generator = genai.Generator(self._model, parameters)
        return self.generator

    def feed(self, tokens: list[int]) -> Logits:
        generator = self.generator or self.start()
        # Some devices can append tokens only once, so use generate_next_token whenever genai
        # would choose the same token. The exception is end-of-text: genai would end the sequence,
        # but the request may ignore that token.
        if tokens == [self._best] and self._best not in self._end_of_text:
            generator.generate_next_token()
        else:
            generator.append_tokens(np.array(tokens, np.int32))
        self.position += len(tokens)
        logits: Logits = generator.get_logits()[0, -1]
        self._best = int(logits.argmax())
        return logits

    def interrupt(self) -> None:
        """Do nothing. A genai call cannot be interrupted, so a cancel waits for the step to end."""


def _load_slots(call: LoadGenai) -> list[GenaiSlot]:
    described = json.loads(Path(call.folder, "genai_config.json").read_bytes())
    if not call.on_cpu:
        _register(call)
    config = genai.Config(call.folder)
    if call.on_cpu:
        config.clear_providers()
    options = {"session_options": {"intra_op_num_threads": call.threads}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    model = genai.Model(config)

    # Force greedy search, so that genai always chooses the token with the highest logit.
    search = {"max_length": call.max_length, "do_sample": False, "num_beams": 1, "min_length": 0}
    search.update(repetition_penalty=1, no_repeat_ngram_size=0)
    # A vendor's folder sets its own chunk size.
    if not _names_a_device(described["model"]["decoder"]):
        search["chunk_size"] = call.chunk_tokens
    ends = described["model"].get("eos_token_id", [])
    return [GenaiSlot(model, search, np.ravel(ends).tolist()) for _ in range(call.sequences)]


def _names_a_device(decoder: dict[str, Any]) -> bool:
    options = decoder.get("session_options", {})
    return bool(
        decoder.get("pipeline")
        or options.get("provider_options")
        or options.get("custom_ops_library")
    )


def _register(call: LoadGenai) -> None:
    from .provider import BUILT_IN
    from .vendors import make_provider

    provider = make_provider(call.provider)
    if provider.name not in BUILT_IN and (library := provider.find_library()):
        genai.register_execution_provider_library(provider.name, library)


class GenaiText(TextService):
    packages = ("onnxruntime_genai", "numpy")

    @queued
    def load(self, call: LoadGenai) -> Evidence:
        slots = _load_slots(call)
        evidence = _profile_warm_up(slots[0], min(WARM_UP_TOKENS, call.max_length - 1))
        # Pass the complete prompt. genai splits the prompt into chunks as the folder allows.
        self.serve([across_switch(slot, call.rope_switch) for slot in slots], call.max_length)
        return evidence


def _profile_warm_up(slot: GenaiSlot, prompt_tokens: int) -> Evidence:
    """Profile a warm-up run. genai reports no node assignment, so the evidence has none."""
    with tempfile.TemporaryDirectory("-edge-harness", ignore_cleanup_errors=True) as folder:
        slot.start().set_runtime_option("enable_profiling", str(Path(folder, "profile")))
        token = int(slot.feed([0] * prompt_tokens).argmax())
        # A hybrid model prefills on the NPU and decodes on the GPU under one provider's name,
        # so count only the NPU commands of the decode step.
        before = xrt.submissions(os.getpid())
        slot.feed([token])
        after = xrt.submissions(os.getpid())
        slot.reset()
        kernels = [kernel for path in Path(folder).iterdir() for kernel in read_kernels(path)]
    return Evidence(kernels=kernels, submissions=None if after is None else after - (before or 0))


class GenaiPlain(PlainService):
    packages = ("onnxruntime_genai", "numpy")

    @queued
    def load(self, call: LoadGenai) -> Evidence:
        self.slot = across_switch(_load_slots(call)[0], call.rope_switch)
        self.chunk_tokens = call.max_length
        return Evidence()
