"""Split Whisper into two parts that can run with static shapes.

The encoder also computes the keys and values of cross-attention, so one decoder serves every step.
That decoder takes one token and a padded KV cache, and returns only the new keys and values.
"""

from typing import Any

import torch
import transformers

from ....inference.parts import Options, TorchPart
from ...pytorch.model import load_pretrained


def _split_heads(values: Any, attention: Any) -> Any:
    return values.reshape(1, -1, attention.num_heads, attention.head_dim)


def _attend(attention: Any, hidden: Any, keys: Any, values: Any, mask: Any = None) -> Any:
    query = _split_heads(attention.q_proj(hidden) * attention.scaling, attention).transpose(1, 2)
    scores = query @ keys if mask is None else query @ keys + mask
    mixed = (scores.softmax(-1) @ values).transpose(1, 2)
    return attention.out_proj(mixed.reshape(1, -1, attention.embed_dim))


def _keys_and_values(attention: Any, hidden: Any) -> tuple[Any, Any]:
    keys, values = (
        _split_heads(it(hidden), attention) for it in (attention.k_proj, attention.v_proj)
    )
    return keys.permute(0, 2, 3, 1), values.transpose(1, 2)


def _feed_forward(layer: Any, hidden: Any) -> Any:
    return layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))


class _Part(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, whisper: Any) -> None:
        super().__init__()
        self.encoder, self.decoder = whisper.model.encoder, whisper.model.decoder
        self.head = whisper.proj_out


class _Encoder(_Part):
    def forward(self, features: Any) -> list[Any]:
        hidden, layers = self.encoder(features)[0], self.decoder.layers
        return [it for layer in layers for it in _keys_and_values(layer.encoder_attn, hidden)]


class _DecoderStep(_Part):
    def forward(self, token: Any, position: Any, mask: Any, *cached: Any) -> list[Any]:
        decoder, new = self.decoder, []
        cross, past = cached[: len(cached) // 2], cached[len(cached) // 2 :]
        positions = torch.nn.functional.embedding(position, decoder.embed_positions.weight)
        hidden = decoder.embed_tokens(token) + positions
        for index, layer in enumerate(decoder.layers):
            own, normed = layer.self_attn, layer.self_attn_layer_norm(hidden)
            pair = slice(2 * index, 2 * index + 2)
            new += [_split_heads(it(normed), own) for it in (own.k_proj, own.v_proj)]
            keys, values = (torch.cat(it, 1) for it in zip(past[pair], new[pair], strict=True))
            hidden = hidden + _attend(
                own, normed, keys.permute(0, 2, 3, 1), values.transpose(1, 2), mask
            )
            normed = layer.encoder_attn_layer_norm(hidden)
            hidden = hidden + _attend(layer.encoder_attn, normed, *cross[pair])
            hidden = hidden + _feed_forward(layer, hidden)
        return [self.head(decoder.layer_norm(hidden)), *new]


def split(folder: str, options: Options) -> dict[str, TorchPart]:
    whisper = load_pretrained(transformers.WhisperForConditionalGeneration, folder)
    config, layers = whisper.config, whisper.model.decoder.layers
    heads, size = layers[0].self_attn.num_heads, layers[0].self_attn.head_dim
    length = config.max_source_positions
    shapes = {"key": (1, heads, size, length), "value": (1, heads, length, size)}
    names = {f"{index}.{kind}": shapes[kind] for index in range(len(layers)) for kind in shapes}
    cross = {f"cross.{name}": torch.zeros(1).expand(shape) for name, shape in names.items()}
    past = {f"past.{name}": torch.zeros(1, 2, heads, size) for name in names}
    features = {"input_features": torch.zeros(1, config.num_mel_bins, 2 * length)}
    step = {name: torch.zeros(1, 1, dtype=torch.int32) for name in ("token", "position")}
    return {
        "encoder": TorchPart(_Encoder(whisper), features, [*cross]),
        "decoder": TorchPart(
            _DecoderStep(whisper),
            {**step, "mask": torch.zeros(1, 1, 1, 3), **cross, **past},
            ["logits", *(f"new.{name}" for name in names)],
            {"mask": {3: "total_length"}, **{name: {1: "past_length"} for name in past}},
        ),
    }
