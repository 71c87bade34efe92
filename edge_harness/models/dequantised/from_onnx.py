"""Find and dequantise the tensors of a decoder from onnxruntime-genai's builder."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from ...worker.stored_tensors import Floats, StoredTensor
from ..decoder import ExportedDecoder
from ..graphs.onnx_file import int_attribute, read_graph, type_name
from .tensors import EMBEDDING, CannotMap, DequantisedTensor, TensorFormat

# The builder changes these families' weights only in the ways that this module undoes.
_GEMMA = ("gemma", "gemma2")
FAMILIES = ("llama", "mistral", "phi3", "qwen2", "qwen3", *_GEMMA)
_PACKED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class OnnxTensors:
    def __init__(
        self, decoder: ExportedDecoder, family: str, source: Mapping[str, StoredTensor]
    ) -> None:
        if decoder.needs_genai:
            raise CannotMap("a vendor prepared this model for its own device")
        if family not in FAMILIES:
            raise CannotMap(f"the harness does not know how an export stores {family}'s tensors")
        self._decoder, self._is_gemma, self._source = decoder, family in _GEMMA, source
        self._graph = read_graph(decoder.graph).graph
        self._stored = {tensor.name: tensor for tensor in self._graph.initializer}
        self._matrices = {
            f"{node.input[1].partition('.MatMul')[0]}.weight": self._matrix(node)
            for node in self._graph.node
            if node.op_type in ("MatMul", "MatMulNBits") and node.input[1] in self._stored
        }

    def weight_names(self) -> set[str]:
        return {tensor.name for tensor in self._matrices.values()}

    def find(self, name: str) -> list[DequantisedTensor]:
        if name == EMBEDDING:
            return self._embedding()
        if whole := self._named(name):
            return [whole]
        for packed, parts in _PACKED.items():
            if f".{packed}." in name:
                return list(filter(None, (self._named(name.replace(packed, it)) for it in parts)))
            for number, part in enumerate(parts):
                if f".{part}." in name and (whole := self._named(name.replace(part, packed))):
                    rows = [self._source[name.replace(part, it)].shape[0] for it in parts]
                    return [whole.rows(sum(rows[:number]), rows[number])]
        return []

    def _named(self, name: str) -> DequantisedTensor | None:
        name = name.replace(".self_attn.", ".attn.")
        if name in self._matrices:
            return self._matrices[name]
        last = f"model.layers.{self._decoder.architecture.layers}"
        name = name.replace("model.norm.", f"{last}.final_norm_layernorm.")
        name = name.replace("_norm.weight", "_norm.layernorm.weight")
        if (name := name.replace("_proj.bias", "_proj.Add.bias")) not in self._stored:
            return None
        tensor = self._floats(name)
        return tensor.minus_one() if self._is_gemma and name.endswith("norm.weight") else tensor

    def _embedding(self) -> list[DequantisedTensor]:
        if EMBEDDING in self._stored:
            return [self._floats(EMBEDDING)]
        # A tied embedding is a reshaped or transposed view of the head's weight.
        head = self._matrices.get("lm_head.weight")
        views = (node for node in self._graph.node if node.op_type in ("Reshape", "Transpose"))
        return [head] if head and any(head.name in node.input for node in views) else []

    def _floats(self, name: str, is_transposed: bool = False) -> DequantisedTensor:
        def read(rows: slice) -> Floats:
            array = self._array(name)
            return np.array((array.T if is_transposed else array)[rows], np.float32)

        stored = self._stored[name]
        if "float" not in (kind := type_name(stored.data_type)):
            raise CannotMap(f"{name} is stored in {kind}")
        shape = tuple(stored.dims)[:: -1 if is_transposed else 1]
        return DequantisedTensor(name, TensorFormat.of_floats(kind), shape, read)

    def _matrix(self, node: onnx.NodeProto) -> DequantisedTensor:
        if node.op_type == "MatMul":
            return self._floats(node.input[1], is_transposed=True)
        _, packed, scales, zero_points, groups, *_ = *node.input, "", ""
        height, width, block = (int_attribute(node, it) for it in ("N", "K", "block_size"))
        bits = int_attribute(node, "bits", 4)
        if groups or bits not in (2, 4, 8) or int_attribute(node, "weight_prepacked"):
            raise CannotMap(f"{packed} is reordered or packed for one device")

        def read(rows: slice) -> Floats:
            def of(name: str) -> Any:
                return self._array(name).reshape(height, -1)[rows]

            scale = of(scales).astype(np.float32)[..., None]
            zero = of(zero_points) if zero_points else np.full((1, 1), 2.0 ** (bits - 1))
            if zero.dtype == np.uint8:
                zero = _unpack(zero, bits)[:, : math.ceil(width / block)]
            values = _unpack(of(packed), bits).reshape(len(scale), -1, block).astype(np.float32)
            values -= zero.astype(np.float32)[..., None]
            return np.asarray((values * scale).reshape(len(scale), -1)[:, :width])

        kind = TensorFormat(f"int{bits}", bits, block)
        return DequantisedTensor(packed, kind, (height, width), read)

    def _array(self, name: str) -> Any:
        tensor = self._stored[name]
        if not (place := {entry.key: entry.value for entry in tensor.external_data}):
            return onnx.numpy_helper.to_array(tensor)
        path = self._decoder.graph.parent / place["location"]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return np.memmap(path, dtype, "r", int(place.get("offset", 0)), tuple(tensor.dims))


def _unpack(packed: Any, bits: int) -> Any:
    """Split each byte of the rows into its values, lowest bits first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return (packed[..., None] >> shifts & (1 << bits) - 1).reshape(len(packed), -1)
