"""The backend's side in the worker process, where the harness's library is `edge_worker`."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16
import numpy as np
from edge_worker.service import queued
from edge_worker.text.plain import PlainService
from edge_worker.text.service import TextService
from edge_worker.wire.calls import LoadCheckpoint
from edge_worker.wire.evidence import Operator, Trace
from safetensors import safe_open
from threadpoolctl import threadpool_limits

Array = np.ndarray[Any, Any]


class Llama:
    def __init__(self, call: LoadCheckpoint) -> None:
        threadpool_limits(call.threads)
        self.config = config = json.loads(Path(call.folder, "config.json").read_bytes())
        self.weights: dict[str, Array] = {}
        for path in Path(call.folder).glob("model*.safetensors"):
            with safe_open(path, "numpy") as file:
                for name in file.offset_keys():
                    self.weights[name.removeprefix("model.")] = np.float32(file.get_tensor(name))
        self.weights.setdefault("lm_head.weight", self.weights["embed_tokens.weight"])
        heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads") or heads
        self.head_dim = width = config.get("head_dim") or config["hidden_size"] // heads
        theta = (config.get("rope_parameters") or config).get("rope_theta", 10_000)
        self.frequencies = 1 / theta ** (np.arange(0, width, 2, dtype=np.float32) / width)
        self.trace: list[Operator] | None = None

    def matmul(self, left: Array, right: Array) -> Array:
        result = left @ right
        if self.trace is not None:  # Placement is measured from this: where each product ran.
            self.trace.append(Operator("matmul", result.device, result.size * left.shape[-1]))
        return result

    def linear(self, x: Array, name: str) -> Array:
        return self.matmul(x, self.weights[f"{name}.weight"].T)

    def norm(self, x: Array, name: str) -> Array:
        rms = np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        return x / rms * self.weights[f"{name}.weight"]

    def attend(self, x: Array, name: str, cache: Array, start: int) -> Array:
        positions = np.arange(start, end := start + len(x))
        angles = np.float32(positions)[:, None] * self.frequencies
        cos, sin = np.cos(angles), np.sin(angles)

        def rotated(heads: Array) -> Array:
            low, high = np.split(heads, 2, axis=-1)
            return np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

        shape = len(x), self.kv_heads, -1, self.head_dim  # Query heads are grouped by KV head.
        q, k, v = (
            self.linear(x, f"{name}.{it}_proj").reshape(shape).transpose(1, 2, 0, 3) for it in "qkv"
        )
        cache[0, ..., start:end, :], cache[1, ..., start:end, :] = rotated(k), v
        keys, values = cache[..., :end, :]
        scores = self.matmul(rotated(q) / self.head_dim**0.5, keys.swapaxes(-1, -2))
        np.copyto(scores, -np.inf, where=positions[:, None] < np.arange(end))
        scores -= scores.max(-1, keepdims=True)
        mixed = self.matmul(np.exp(scores, out=scores), values) / scores.sum(-1, keepdims=True)
        return self.linear(mixed.transpose(2, 0, 1, 3).reshape(len(x), -1), f"{name}.o_proj")


class Sequence:
    """One request's KV cache. The harness's scheduler calls these three methods."""

    def __init__(self, model: Llama, max_length: int) -> None:
        shape = model.config["num_hidden_layers"], 2, model.kv_heads, 1, max_length, model.head_dim
        self.model, self.cache = model, np.zeros(shape, np.float32)
        self.reset()

    def reset(self) -> None:
        self.position, self.is_interrupted = 0, False

    def interrupt(self) -> None:
        self.is_interrupted = True

    def feed(self, tokens: list[int]) -> Array:
        model, x = self.model, self.model.weights["embed_tokens.weight"][tokens]
        for number, cache in enumerate(self.cache):
            if self.is_interrupted:
                raise InterruptedError
            layer = f"layers.{number}"
            normed = model.norm(x, f"{layer}.input_layernorm")
            x += model.attend(normed, f"{layer}.self_attn", cache, self.position)
            normed = model.norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (model.linear(normed, f"{layer}.mlp.{it}_proj") for it in ("gate", "up"))
            x += model.linear(gate * (1 + np.tanh(gate / 2)) / 2 * up, f"{layer}.mlp.down_proj")
        self.position += len(tokens)
        return model.linear(model.norm(x[-1], "norm"), "lm_head")


class NumpyText(TextService):
    packages = ("numpy",)

    @queued
    def load(self, call: LoadCheckpoint) -> Trace:
        model = Llama(call)
        slots = [Sequence(model, call.max_length) for _ in range(call.sequences)]
        model.trace = warm_up = []
        slots[0].feed([0])
        slots[0].reset()
        model.trace = None
        self.serve(slots, call.chunk_tokens)
        return Trace(warm_up)


class NumpyPlain(PlainService):
    """The same model without the scheduler. Parity compares the engine with it."""

    @queued
    def load(self, call: LoadCheckpoint) -> Trace:
        self.slot, self.chunk_tokens = Sequence(Llama(call), call.max_length), call.chunk_tokens
        return Trace()
