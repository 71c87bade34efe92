"""Run an exported decoder one step at a time, keeping a sequence's KV cache."""

from typing import Any

import numpy as np
import onnxruntime as ort

from ...text.request import Logits
from ...wire.calls import LoadDecoder
from .provider import CPU, ExecutionProvider

_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(int32)": np.int32,
    "tensor(int64)": np.int64,
}


class Decoder:
    def __init__(
        self, session: ort.InferenceSession, provider: ExecutionProvider, load: LoadDecoder
    ) -> None:
        self.session, self.provider = session, provider
        self.layout, self.max_length = load.layout, load.max_length
        self.types = {
            value.name: _TYPES[value.type]
            for value in (*session.get_inputs(), *session.get_outputs())
            if value.type in _TYPES
        }
        self.mask = np.ones((1, self.max_length), self.types.get(self.layout.attention_mask))

    def inputs(self, tokens: list[int], position: int) -> dict[str, Any]:
        """Return all inputs except the KV cache, for `tokens` starting at `position`."""
        layout, end = self.layout, position + len(tokens)
        inputs = {layout.input_ids: np.array([tokens], self.types[layout.input_ids])}
        if layout.attention_mask in self.types:
            inputs[layout.attention_mask] = self.mask[:, :end]
        if layout.position_ids in self.types:
            positions = np.arange(position, end, dtype=self.types[layout.position_ids])
            inputs[layout.position_ids] = positions[None]
        return inputs

    def empty_cache(self, length: int) -> dict[str, Any]:
        shape = (1, self.layout.kv_heads, length, self.layout.head_dim)
        # Writing the zeros makes the pages resident, so the cache counts as used memory at once.
        return {name: np.full(shape, 0, self.types[name]) for name in self.layout.cache}


class _OrtSlot:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.reset()

    def reset(self) -> None:
        self.position = 0
        self.run_options = ort.RunOptions()
        self.run_options.log_severity_level = 4  # Do not log an interrupt as an error.
        # "0" is the default. Without this entry, the Python wrapper raises and catches an error in
        # every run.
        self.run_options.add_run_config_entry("gpu_graph_id", "0")

    def interrupt(self) -> None:
        self.run_options.terminate = True


class BoundSlot(_OrtSlot):
    """A slot with one KV cache buffer, bound as both past and present to avoid copies."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self._binding = decoder.session.io_binding()
        self._binding.bind_output(decoder.layout.logits)  # Bind the logits first, as output 0.
        self._cache = {
            name: decoder.provider.cache_buffer(decoder.session, zeros)
            for name, zeros in decoder.empty_cache(decoder.max_length).items()
        }
        for past, present in decoder.layout.cache.items():
            buffer = self._cache[past]
            self._binding.bind_ortvalue_input(past, buffer)
            self._binding.bind_ortvalue_output(present, buffer)
        self._step: dict[str, Any] | None = None
        """The arrays that stay bound from one decode step to the next."""

    def feed(self, tokens: list[int]) -> Logits:
        if self._step is None or len(tokens) > 1:
            return self._bind_and_run(tokens)
        decoder, layout, step = self.decoder, self.decoder.layout, self._step
        step[layout.input_ids][0, 0] = tokens[0]
        if layout.position_ids in step:
            step[layout.position_ids][0, 0] = self.position
        self.position += 1
        if layout.attention_mask in step:
            self._binding.bind_cpu_input(layout.attention_mask, decoder.mask[:, : self.position])
        decoder.session.run_with_iobinding(self._binding, self.run_options)
        last: Logits = step[layout.logits][0, 0]
        return last

    def _bind_and_run(self, tokens: list[int]) -> Logits:
        decoder, binding, name = self.decoder, self._binding, self.decoder.layout.logits
        inputs, self._step = decoder.inputs(tokens, self.position), None
        for input_name, array in inputs.items():
            binding.bind_cpu_input(input_name, array)
        binding.bind_output(name)
        decoder.session.run_with_iobinding(binding, self.run_options)
        self.position += len(tokens)
        logits = binding.get_outputs()[0].numpy()[:, -1:].copy()
        # Other devices copy an input when it is bound, and would not see later changes.
        if len(tokens) == 1 and decoder.provider.name == CPU:
            binding.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(logits))
            self._step = {**inputs, name: logits}
        last: Logits = logits[0, 0]
        return last


class GrowingSlot(_OrtSlot):
    """A slot whose KV cache grows at each step. It needs only `run`, so any decoder works."""

    def reset(self) -> None:
        super().reset()
        self._cache = self.decoder.empty_cache(0)

    def feed(self, tokens: list[int]) -> Logits:
        layout = self.decoder.layout
        logits, *present = self.decoder.session.run(
            [layout.logits, *layout.cache.values()],
            {**self.decoder.inputs(tokens, self.position), **self._cache},
            self.run_options,
        )
        self._cache = dict(zip(layout.cache, present, strict=True))
        self.position += len(tokens)
        last: Logits = logits[0, -1]
        return last
