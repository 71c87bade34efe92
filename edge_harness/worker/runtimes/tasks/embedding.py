"""The tokenizer, program, export and reference of a text embedding model."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...inference.parts import (
    Options,
    Processor,
    Program,
    SourceModel,
    TorchPart,
    array_to_text,
    text_to_array,
)
from ...wire.tensors import Array, Tensors

# A tokenizer reads all of a text before it truncates, which takes memory without limit.
_CHARACTERS_PER_TOKEN = 64
_POOLINGS: dict[str, Callable[[Array], Array]] = {
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.max(0),
    "mean": lambda tokens: tokens.mean(0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(0) / len(tokens) ** 0.5,
    "weightedmean": lambda tokens: np.average(tokens, 0, np.arange(len(tokens)) + 1),
    "lasttoken": lambda tokens: tokens[-1],
}


class TextProcessor(Processor):
    def __init__(self, folder: str, options: Options) -> None:
        from transformers import AutoTokenizer

        super().__init__(folder, options)
        self._tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )

    def prepare(self, sample: Tensors) -> Tensors:
        most = self.options["max_tokens"]
        text = array_to_text(sample["text"])[: most * _CHARACTERS_PER_TOKEN]
        text = text.lower() if self.options["lower_case"] else text
        inputs = self._tokenizer(text, truncation=True, max_length=most)
        return {name: np.array([values], np.int64) for name, values in inputs.items()}


class Embed(Program):
    def run(self, inputs: Tensors) -> Tensors:
        graph, ids = self.graphs["model"], inputs["input_ids"]
        first, count = next(iter(graph.inputs)), ids.shape[1]
        batch = graph.padded_size(first, 0, 1, ())
        length = graph.padded_size(first, 1, count, self.options["buckets"])
        if len(graph.inputs) == 1:
            inputs = {first: ids}
        elif "token_type_ids" not in inputs:
            inputs = {**inputs, "token_type_ids": np.zeros_like(ids)}
        if (batch, length) != ids.shape:
            inputs = {name: _resized(it, length).repeat(batch, 0) for name, it in inputs.items()}
        outputs = graph(inputs)
        output = outputs.get("sentence_embedding", next(iter(outputs.values())))[0]
        return _embedding(output if output.ndim == 1 else output[:count], self.options)


class SourceEmbedder(SourceModel):
    def __init__(self, folder: str, options: Options) -> None:
        super().__init__(folder, options)
        self._processor, self._model = TextProcessor(folder, options), _load(folder)

    def answer(self, sample: Tensors) -> Tensors:
        import torch

        inputs = {key: torch.from_numpy(it) for key, it in self._processor.prepare(sample).items()}
        with torch.no_grad():
            return _embedding(self._model(**inputs).last_hidden_state[0].numpy(), self.options)


def encoder_parts(folder: str, options: Options) -> dict[str, TorchPart]:
    import torch

    from ..pytorch.model import whole_model

    inputs = TextProcessor(folder, options).prepare({"text": text_to_array("a b")})
    # The example is padded. Otherwise transformers skips the mask, and so would the export.
    example = {name: torch.from_numpy(_resized(it, it.size + 2)) for name, it in inputs.items()}
    free = {name: {1: "tokens"} for name in (*example, "last_hidden_state")}
    return whole_model(_load(folder), example, ["last_hidden_state"], free)


def _resized(row: Array, length: int) -> Array:
    """Pad a row of tokens with zeros, or cut it. The last token marks the end, so it stays."""
    if row.shape[1] > length:
        return np.concatenate([row[:, : length - 1], row[:, -1:]], 1)
    return np.pad(row, ((0, 0), (0, length - row.shape[1])))


def _embedding(output: Array, options: Options) -> Tensors:
    """Pool the tokens' vectors, unless the graph has done so, and normalise the result."""
    vector = output.astype(np.float32, copy=False)
    if vector.ndim > 1:
        vector = np.concatenate([_POOLINGS[mode](vector) for mode in options["pooling"]])
    if options["normalises"]:
        vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
    return {"embedding": vector.astype(np.float32, copy=False)}


def _load(folder: str) -> Any:
    from transformers import AutoModel

    from ..pytorch.model import load_pretrained

    return load_pretrained(AutoModel, folder)
