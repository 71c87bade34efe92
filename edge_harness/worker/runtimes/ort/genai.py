"""The text engine on onnxruntime-genai, for folders that a vendor prepared for its device.

The folder's genai_config.json chooses the provider. The harness overrides the thread count.
"""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import onnxruntime_genai as genai

from ...linking import copy_with_links
from ...service import queued
from ...text.long_rope import across_switch
from ...text.plain import PlainService
from ...text.request import Logits
from ...text.service import WARM_UP_TOKENS, TextService
from ...wire.calls import LoadGenai
from ...wire.evidence import Evidence
from . import xrt
from .profile import read_kernels
from .provider import BUILT_IN
from .vendors import make_provider

_CONFIG = "genai_config.json"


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


def _load_slots(call: LoadGenai, profile_in: Path | None = None) -> list[GenaiSlot]:
    """Load the model. With `profile_in`, the model writes its profiles there when it is freed."""
    described, folder = _read_config(call), call.folder
    stages = _stages(described["model"]["decoder"])
    if call.on_cpu and any(map(_names_a_device, stages)):
        raise LookupError("the stages of this pipeline name a provider, so the CPU cannot run it")
    if profile_in and stages:
        folder = _copy_with_profiled_stages(call, profile_in)
    config = genai.Config(folder)
    if call.on_cpu:
        config.clear_providers()
    options: dict[str, object] = {"intra_op_num_threads": call.threads}
    if profile_in:
        options["enable_profiling"] = str(profile_in / "decoder")
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    model = genai.Model(config)

    # Force greedy search, so that genai always chooses the token with the highest logit.
    search = {"max_length": call.max_length, "do_sample": False, "num_beams": 1, "min_length": 0}
    search.update(repetition_penalty=1, no_repeat_ngram_size=0)
    # A vendor's folder sets its own chunk size.
    if not _names_a_device(described["model"]["decoder"]):
        search["chunk_size"] = call.chunk_tokens
    ends = described["model"].get("eos_token_id", [])
    return [GenaiSlot(model, search, np.ravel(ends).tolist()) for _ in range(call.sequences)]


def _read_config(call: LoadGenai) -> Any:
    return json.loads(Path(call.folder, _CONFIG).read_bytes())


def _stages(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    pipeline = decoder.get("pipeline", [])
    groups = pipeline if isinstance(pipeline, list) else [pipeline]
    return [stage for group in groups for stage in group.values()]


def _copy_with_profiled_stages(call: LoadGenai, scratch: Path) -> str:
    """Copy the folder with profiling on in each stage, which genai's config overlay cannot do."""
    described, copy = _read_config(call), scratch / "model"
    decoder = described["model"]["decoder"]
    for number, stage in enumerate(_stages(decoder)):
        options = stage.get("session_options", decoder.get("session_options", {}))
        stage["session_options"] = {**options, "enable_profiling": str(scratch / f"stage{number}")}
    copy_with_links(Path(call.folder), copy)
    (copy / _CONFIG).unlink()  # Writing through the link would change the user's file.
    (copy / _CONFIG).write_text(json.dumps(described, ensure_ascii=False), encoding="utf-8")
    return str(copy)


def _names_a_device(decoder: dict[str, Any]) -> bool:
    options = decoder.get("session_options", {})
    return bool(
        decoder.get("pipeline")
        or options.get("provider_options")
        or options.get("custom_ops_library")
    )


def _register(call: LoadGenai) -> None:
    if call.on_cpu:
        return
    provider = make_provider(call.provider)
    provider.prepare_genai()
    if provider.name not in BUILT_IN and (library := provider.find_library()):
        genai.register_execution_provider_library(provider.name, library)


class GenaiText(TextService):
    packages = ("onnxruntime_genai", "numpy")

    @queued
    def load(self, call: LoadGenai) -> Evidence:
        _register(call)
        with tempfile.TemporaryDirectory("-edge-harness", ignore_cleanup_errors=True) as folder:
            slots, evidence = _load_and_profile(call, Path(folder))
        # Pass the complete prompt. genai splits the prompt into chunks as the folder allows.
        self.serve([across_switch(slot, call.rope_switch) for slot in slots], call.max_length)
        return evidence


def _load_and_profile(call: LoadGenai, scratch: Path) -> tuple[list[GenaiSlot], Evidence]:
    """Load the model and profile a warm-up. genai reports no node assignment."""
    if _can_profile_one_run(call):
        slots = _load_slots(call)
        slots[0].start().set_runtime_option("enable_profiling", str(scratch / "run"))
    else:
        # A session's profile cannot be stopped, so profile one load and use a second load.
        _warm_up(_load_slots(call, profile_in=scratch)[0], call)
        slots = _load_slots(call)
    submissions = _warm_up(slots[0], call)
    kernels = [kernel for path in scratch.glob("*.json") for kernel in read_kernels(path)]
    return slots, Evidence(kernels=kernels, submissions=submissions)


def _can_profile_one_run(call: LoadGenai) -> bool:
    """Return whether genai can profile a single run. It never can for a pipeline's stages."""
    is_recent = tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 25)
    has_stages = _stages(_read_config(call)["model"]["decoder"])
    return is_recent and hasattr(genai.Generator, "set_runtime_option") and not has_stages


def _warm_up(slot: GenaiSlot, call: LoadGenai) -> int | None:
    """Run a prompt and one decode step. Return the step's number of commands to an AMD NPU."""
    token = int(slot.feed([0] * min(WARM_UP_TOKENS, call.max_length - 1)).argmax())
    # A hybrid model prefills on the NPU and decodes on the GPU under one provider's name,
    # so count only the NPU commands of the decode step.
    before = xrt.submissions(os.getpid())
    slot.feed([token])
    after = xrt.submissions(os.getpid())
    slot.reset()
    return None if after is None else after - (before or 0)


class GenaiPlain(PlainService):
    packages = ("onnxruntime_genai", "numpy")

    @queued
    def load(self, call: LoadGenai) -> Evidence:
        _register(call)
        self.slot = across_switch(_load_slots(call)[0], call.rope_switch)
        self.chunk_tokens = call.max_length
        return Evidence()
