"""The text engine and the plain runtime for ONNX Runtime."""

from functools import partial

from ...service import queued
from ...text.long_rope import across_switch
from ...text.plain import PlainService
from ...text.service import WARM_UP_TOKENS, TextService
from ...wire.calls import GraphSource, LoadDecoder
from ...wire.evidence import Evidence
from .decoder import BoundSlot, Decoder, GrowingSlot
from .provider import CPU
from .session import ObservedSession, decoder_options
from .vendors import make_provider


class OrtText(TextService):
    packages = ("onnxruntime", "numpy")

    @queued
    def load(self, call: LoadDecoder) -> Evidence:
        """Load and warm up the model, and return the placement evidence of the warm-up."""
        target, options = make_provider(call.provider), partial(decoder_options, call.threads)
        observed = ObservedSession(GraphSource(call.graph), target, options)
        decoder = Decoder(observed.session, target, call)
        make_slot = BoundSlot if decoder.layout.shares_cache else GrowingSlot
        switch = call.layout.rope_switch
        slots = [across_switch(make_slot(decoder), switch) for _ in range(call.sequences)]
        prompt = [0] * min(WARM_UP_TOKENS, call.chunk_tokens, call.max_length - 1)
        try:
            slots[0].feed(prompt)
            slots[0].feed([0])
            slots[0].reset()
        finally:
            evidence = observed.evidence()
        self.serve(slots, call.chunk_tokens)
        inputs = {**decoder.inputs(prompt, 0), **decoder.empty_cache(0)}
        evidence.input_shapes = {name: list(array.shape) for name, array in inputs.items()}
        return evidence


class OrtPlain(PlainService):
    packages = ("onnxruntime", "numpy")

    @queued
    def load(self, call: LoadDecoder) -> Evidence:
        target, options = make_provider(call.provider), partial(decoder_options, call.threads)
        session = target.open(GraphSource(call.graph), options)
        decoder = Decoder(session, target, call)
        # On a GPU, the kind of KV cache selects the attention kernel. DirectML requires a shared
        # cache.
        bound = decoder.layout.shares_cache and target.name != CPU
        slot = BoundSlot(decoder) if bound else GrowingSlot(decoder)
        self.slot = across_switch(slot, call.layout.rope_switch)
        self.chunk_tokens = call.chunk_tokens
        return Evidence()
