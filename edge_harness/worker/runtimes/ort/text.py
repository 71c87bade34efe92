"""The text engine on ONNX Runtime, and the same runtime used plainly."""

from functools import partial
from typing import Any

from ...service import queued
from ...text.plain import PlainService
from ...text.service import WARM_UP_TOKENS, TextService
from .decoder import BoundSlot, Decoder, GrowingSlot, Layout
from .provider import CPU, GraphSource
from .session import ObservedSession, decoder_options
from .vendors import make_provider


class OrtText(TextService):
    packages = ("onnxruntime", "numpy")

    @queued
    def load(
        self,
        graph: str,
        layout: dict[str, Any],
        provider: dict[str, Any],
        threads: int,
        max_length: int,
        chunk_tokens: int,
        sequences: int,
    ) -> dict[str, Any]:
        """Load, warm up, and return the evidence of where this very session ran the warm-up."""
        target = make_provider(provider)
        observed = ObservedSession(GraphSource(graph), target, partial(decoder_options, threads))
        decoder = Decoder(observed.session, target, Layout(**layout), max_length)
        make_slot = BoundSlot if decoder.layout.shares_cache else GrowingSlot
        slots = [make_slot(decoder) for _ in range(sequences)]
        prompt = [0] * min(WARM_UP_TOKENS, chunk_tokens, max_length - 1)
        try:
            slots[0].feed(prompt)
            slots[0].feed([0])
            slots[0].reset()
        finally:
            evidence = observed.evidence()
        self.serve(slots, chunk_tokens)
        inputs = {**decoder.inputs(prompt, 0), **decoder.empty_cache(0)}
        return {**evidence, "input_shapes": {name: array.shape for name, array in inputs.items()}}


class OrtPlain(PlainService):
    packages = ("onnxruntime", "numpy")

    @queued
    def load(
        self,
        graph: str,
        layout: dict[str, Any],
        provider: dict[str, Any],
        threads: int,
        max_length: int,
        chunk_tokens: int,
    ) -> None:
        target = make_provider(provider)
        session = target.open(GraphSource(graph), partial(decoder_options, threads))
        decoder = Decoder(session, target, Layout(**layout), max_length)
        # A GPU's attention picks its kernel by the kind of cache, and DirectML's needs it shared.
        bound = decoder.layout.shares_cache and target.name != CPU
        self.slot = BoundSlot(decoder) if bound else GrowingSlot(decoder)
        self.chunk_tokens = chunk_tokens
