"""Run Whisper's graphs one token at a time: the harness's own export, or one by optimum."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from ....inference.parts import LoadedGraph
from ....wire.tensors import Array, Tensors

_CACHE_STEP = 32  # The KV cache grows in steps, so that a provider meets few shapes.
_MASKED = -100  # Low enough for softmax, and small enough to leave a quantised range useful.


class WhisperGraphs(Protocol):
    def encode(self, features: Array) -> None:
        """Run the encoder on one window, and empty the KV cache."""

    def step(self, token: int) -> Array:
        """Add a token to the KV cache, and return the logits of the next token."""


def choose_decoder(graphs: Mapping[str, LoadedGraph], max_length: int) -> WhisperGraphs:
    encoder, decoder = graphs["encoder"], graphs["decoder"]
    if "input_ids" in decoder.inputs:
        return GrowingCache(encoder, decoder, graphs.get("cached_decoder", decoder))
    return PaddedCache(encoder, decoder, max_length)


class PaddedCache:
    """The graphs of parts.py. The KV cache is padded and masked, so its shape can be static."""

    def __init__(self, encoder: LoadedGraph, decoder: LoadedGraph, max_length: int) -> None:
        self._encoder, self._decoder, self._max_length = encoder, decoder, max_length
        length = self._padded(max_length)
        self._cache = {
            name: np.empty((1, length, *map(int, shape[2:])), decoder.types[name])
            for name, shape in decoder.inputs.items()
            if name.startswith("past.")
        }

    def encode(self, features: Array) -> None:
        self._decoder.hold({})  # Free the last window's keys and values first.
        self._decoder.hold(self._encoder({"input_features": features}))
        for past in self._cache.values():
            past.fill(0)
        self._position = 0

    def step(self, token: int) -> Array:
        position, total = self._position, self._padded(self._position + 1)
        mask = np.zeros((1, 1, 1, total), np.float32)
        mask[..., position:-1] = _MASKED  # The graph puts the new token last.
        inputs = {"token": np.array([[token]]), "position": np.array([[position]]), "mask": mask}
        outputs = self._decoder(
            inputs | {key: it[:, : total - 1] for key, it in self._cache.items()}
        )
        for name, past in self._cache.items():
            past[:, position] = outputs[name.replace("past.", "new.")][:, 0]
        self._position += 1
        return outputs["logits"].reshape(-1)

    def _padded(self, length: int) -> int:
        rounded = min(-(-length // _CACHE_STEP) * _CACHE_STEP, self._max_length)
        return self._decoder.padded_size("mask", 3, rounded, [self._max_length])


class GrowingCache:
    """optimum's graphs: a decoder for the first step and one for the others, or both merged."""

    def __init__(self, encoder: LoadedGraph, first: LoadedGraph, later: LoadedGraph) -> None:
        self._encoder, self._first, self._later = encoder, first, later
        if first is later:
            first.observed_runs = 2  # One for each branch.

    def encode(self, features: Array) -> None:
        self._later.hold({})
        outputs = self._encoder({"input_features": features})
        self._hidden = {"encoder_hidden_states": next(iter(outputs.values()))}
        self._past: Tensors = {
            name: np.zeros((1, int(shape[1]), 0, int(shape[3])))
            for name, shape in self._first.inputs.items()
            if name.startswith("past_key_values.")
        }
        self._position = 0

    def step(self, token: int) -> Array:
        is_cached = self._position > 0
        inputs = {
            "input_ids": np.array([[token]]),
            "cache_position": np.array([self._position]),
            "use_cache_branch": np.array([is_cached]),
            **self._past,
        }
        outputs = self._later(inputs) if is_cached else self._first(inputs | self._hidden)
        present = {name.replace("present.", "past_key_values."): it for name, it in outputs.items()}
        self._past = {name: it for name, it in present.items() if ".decoder." in name}
        if not is_cached:  # Only the first step computes the keys and values of cross-attention.
            cross = {name: it for name, it in present.items() if ".encoder." in name}
            self._later.hold(cross | self._hidden)
        self._position += 1
        return outputs["logits"].reshape(-1)
