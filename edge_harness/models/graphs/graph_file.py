"""A graph file under test, with its identity and the inputs to run it on."""

import copy
import hashlib
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import onnx
import onnx.inliner

from ...errors import BadInput, Refused
from ...worker.wire.tensors import Array, Tensors
from ..gguf.names import is_gguf
from .formats import QUANTISED_OP, graph_format
from .inputs import (
    check_types,
    choose_inputs,
    fed_inputs,
    interface_of,
    read_npz,
    sample_files,
    undeclared_inputs,
)
from .onnx_file import data_files, declared_shape, named_sizes, nodes_within, read_graph
from .options import GraphOptions
from .rewrite import follow_data_links, rewrite
from .torch_file import is_torch_file, read_torch_file
from .variants import RANDOM_OPS, fix_noise, ranked_outputs


@dataclass(frozen=True)
class GraphIdentity:
    """The facts that identify a graph in a result."""

    path: str
    digest: str
    """The SHA-256 of the graph file and its external data, concatenated."""
    format: str
    opset: int | None
    component: str | None
    source_model: str | None
    exporter: str | None


class GraphFile:
    """An ONNX or PyTorch graph file, with the inputs to run it on."""

    is_quantised = False
    """Whether any node rounds values to integers."""
    is_random = False
    shapes_may_change = False
    """Whether later runs may have other shapes than `inputs`, on a device that allows it."""
    sample_files: Sequence[Path] = ()
    """The samples of these shapes, if --inputs is a folder. `inputs` holds the first one."""
    _variant = b""

    def __init__(
        self,
        path: Path,
        options: GraphOptions,
        inputs: Mapping[str, Array] | str | Path | None = None,
    ) -> None:
        """Read the graph. Raise BadInput if it is damaged or does not match options or inputs."""
        self.path, self._options = path.absolute(), options
        if not os.path.isfile(path):
            raise BadInput(f"There is no file {path}. Give the path of an .onnx or .pt2 graph.")
        if is_gguf(str(path)):
            remedy = 'For its placement, run "edge-harness accept --only placement --model FILE".'
            raise BadInput(f"{path} is a GGUF model, not a graph. {remedy}")
        self.family = "pt" if is_torch_file(path) else "onnx"
        self.ranked_outputs: dict[str, tuple[str, int]] = {}
        try:
            model = self._read_torch() if self.family == "pt" else self._read_onnx()
        except Refused as refused:
            raise BadInput(f"{refused.refusals[0].message} Export or download it again.") from None
        self.is_script = model is None
        values = (*model.graph.input, *model.graph.output) if model else ()
        self.declared_shapes = {value.name: declared_shape(value) for value in values}
        self.declared_outputs = {value.name for value in model.graph.output} if model else set()
        self._check_format_and_opset()
        if model is not None:
            check_types(model)
        self._interface = model and interface_of(model)
        inputs = options.inputs if inputs is None else inputs
        self.inputs_path = None
        if isinstance(inputs, str | Path):
            self.inputs_path = source = Path(inputs).expanduser()
            self.sample_files = sample_files(source) if os.path.isdir(source) else ()
            inputs = (
                self._read_sample(self.sample_files[0]) if self.sample_files else read_npz(source)
            )
        self._set_inputs(inputs, options.dim)

    def _set_inputs(self, inputs: Mapping[str, Array] | None, dims: Mapping[str, int]) -> None:
        if self._interface is None:
            self.inputs, self.dims = undeclared_inputs(inputs), {}
        else:
            self.inputs = choose_inputs(self._interface, dims, inputs)
            self.dims = named_sizes(fed_inputs(self._interface), self.shapes)

    def with_inputs(self, inputs: Mapping[str, Array], dims: Mapping[str, int] = {}) -> Self:
        """Return the same graph with other inputs. Raise BadInput if they do not fit."""
        other = copy.copy(self)
        other._set_inputs(inputs, dims)
        return other

    def in_own_types(self, inputs: Tensors) -> Tensors:
        """Convert another graph's inputs to this graph's types. A reference may be more precise."""
        types = {name: array.dtype for name, array in self.inputs.items()}
        return {name: np.asarray(array, types.get(name)) for name, array in inputs.items()}

    def _read_sample(self, path: Path) -> Tensors:
        given = read_npz(path)
        try:
            return self.with_inputs(given, self._options.dim).inputs
        except BadInput as error:
            raise BadInput(f"{path}: {error}") from None

    @property
    def sample_count(self) -> int:
        return len(self.sample_files) or 1

    def samples(self) -> Iterator[tuple[str | None, Tensors]]:
        """Yield each sample's file name and inputs. They are read one at a time."""
        if not self.sample_files:
            yield None, self.inputs
        for path in self.sample_files:
            yield path.name, self._read_sample(path)

    def for_each_shape(self) -> list[Self]:
        """Check every sample, and return the graph once for each shape that the samples have."""
        graphs: dict[tuple[object, ...], Self] = {}
        for path in self.sample_files:
            graph = self.with_inputs(self._read_sample(path))
            graph.sample_files = ()
            graph = graphs.setdefault(tuple(sorted(graph.shapes.items())), graph)
            graph.sample_files = [*graph.sample_files, path]
        return list(graphs.values()) or [self]

    def _read_onnx(self) -> onnx.ModelProto:
        model = read_graph(self.path)
        self._files = [self.path, *data_files(self.path, model)]
        self.format = graph_format(model)
        bodies = [onnx.GraphProto(node=function.node) for function in model.functions]
        ops = {node.op_type for graph in (model.graph, *bodies) for node in nodes_within(graph)}
        self.is_quantised = any(map(QUANTISED_OP.search, ops))
        self.is_random = not RANDOM_OPS.isdisjoint(ops)
        self.ranked_outputs = dict(ranked_outputs(model))
        opsets = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        self.opset = next(opsets, None)
        self._producer = f"{model.producer_name} {model.producer_version}".strip() or None
        return model

    def _read_torch(self) -> onnx.ModelProto | None:
        described = read_torch_file(self.path)
        self._files, self.format = [self.path], described.precision
        self.opset, self._producer = None, described.producer
        return described.interface

    def read(self) -> onnx.ModelProto:
        """Return the ONNX model, without its external data."""
        if self._variant:
            return onnx.ModelProto.FromString(self._variant)
        with self._reading():
            return read_graph(self.path)

    def read_with_weights(self) -> onnx.ModelProto:
        model = self.read_rewritten()[0]
        with self._reading():
            folder = follow_data_links(model, self.path.parent)
            onnx.load_external_data_for_model(model, str(folder))
        return model

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Raise BadInput if reading fails because one of the graph's files no longer exists."""
        try:
            yield
        except (OSError, Refused, onnx.checker.ValidationError):
            if missing := next((it for it in self._files if not os.path.isfile(it)), None):
                raise BadInput(
                    f"{missing} was deleted or moved during the run. Restore it and run again."
                ) from None
            raise

    def read_rewritten(self, fix_shapes: bool = True) -> tuple[onnx.ModelProto, bool]:
        """Return the model to give to a runtime, and whether it differs from the file."""
        model, differs = rewrite(self.read(), self.shapes if fix_shapes else {})
        return model, differs or bool(self._variant)

    def with_model(self, model: onnx.ModelProto) -> Self:
        """Return a graph with the same inputs that runs `model` in place of the file."""
        variant = copy.copy(self)
        variant._variant = model.SerializeToString()
        return variant

    def with_fixed_noise(self) -> Self:
        model = onnx.inliner.inline_local_functions(self.read())
        fix_noise(model)
        return self.with_model(model)

    @property
    def variant_key(self) -> int:
        """A checksum of the model given to `with_model`, or 0 if the file runs unchanged."""
        return zlib.crc32(self._variant)

    @property
    def precisions(self) -> tuple[str, ...]:
        """The formats that limit how closely two runs of the graph can agree."""
        return (self.format, "partly quantised") if self.is_quantised else (self.format,)

    @property
    def free_sizes(self) -> dict[str, int]:
        """The size of each free dimension, under the name that --dim takes."""
        return {**self.dims, **self._options.dim}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.inputs.items()}

    @property
    def full_format(self) -> str:
        return f"{self.family}:{self.format}"

    @property
    def stored_bytes(self) -> int:
        with self._reading():
            return max(len(self._variant), sum(file.stat().st_size for file in self._files))

    @cached_property
    def identity(self) -> GraphIdentity:
        digest, options = hashlib.sha256(), self._options
        for path in self._files:
            with self._reading(), path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return GraphIdentity(
            path=str(self.path),
            digest=f"sha256:{digest.hexdigest()}",
            format=self.full_format,
            opset=self.opset,
            component=options.component,
            source_model=options.source_model,
            exporter=options.exporter or self._producer,
        )

    def _check_format_and_opset(self) -> None:
        claimed, opset = self._options.format, self._options.opset
        names = (self.format, self.full_format)
        if claimed and claimed.lower().replace("float", "fp") not in names:
            raise BadInput(f"{self.path} is {self.full_format}, not {claimed}. Correct --format.")
        if opset and opset != self.opset:
            raise BadInput(f"{self.path} has opset {self.opset}, not {opset}. Correct --opset.")
