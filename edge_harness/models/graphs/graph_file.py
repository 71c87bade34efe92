"""A graph file under test, with its identity and the inputs to run it on."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx

from ...errors import BadInput, Refused
from ...worker.wire.tensors import Array
from .formats import graph_format
from .inputs import check_types, choose_inputs, fed_inputs, read_npz, undeclared_inputs
from .onnx_file import data_files, named_sizes, read_graph
from .options import GraphOptions
from .torch_file import is_torch_file, read_torch_file


@dataclass(frozen=True)
class GraphIdentity:
    path: str
    digest: str
    """The SHA-256 of the graph file and its external data, concatenated."""
    format: str
    opset: int | None
    component: str | None
    source_model: str | None
    exporter: str | None


class GraphFile:
    def __init__(
        self, path: Path, options: GraphOptions, inputs: Mapping[str, Array] | None = None
    ) -> None:
        """Read the graph. Raise BadInput if it is damaged or does not match options or inputs."""
        self.path, self._options = path.absolute(), options
        if not os.path.isfile(path):
            raise BadInput(f"There is no file {path}. Give the path of an .onnx or .pt2 graph.")
        self.family = "pt" if is_torch_file(path) else "onnx"
        try:
            model = self._read_torch() if self.family == "pt" else self._read_onnx()
        except Refused as refused:
            raise BadInput(f"{refused.refusals[0].message} Export or download it again.") from None
        self.is_script = model is None
        self._check_format_and_opset()
        if model is not None:
            check_types(model)
        if inputs is None and options.inputs:
            inputs = read_npz(options.inputs)
        if model is None:
            self.inputs, self.dims = undeclared_inputs(inputs), {}
        else:
            self.inputs = choose_inputs(model, options.dim, inputs)
            self.dims = named_sizes(fed_inputs(model), self.shapes)

    def _read_onnx(self) -> onnx.ModelProto:
        model = read_graph(self.path)
        self._files = [self.path, *data_files(self.path, model)]
        self.format = graph_format(model)
        opsets = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        self.opset = next(opsets, None)
        self._producer = f"{model.producer_name} {model.producer_version}".strip() or None
        return model

    def _read_torch(self) -> onnx.ModelProto | None:
        described = read_torch_file(self.path)
        self._files, self.format = [self.path], described.precision
        self.opset, self._producer = None, described.producer
        return described.interface

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.inputs.items()}

    @property
    def full_format(self) -> str:
        return f"{self.family}:{self.format}"

    @property
    def stored_bytes(self) -> int:
        return sum(file.stat().st_size for file in self._files)

    @cached_property
    def identity(self) -> GraphIdentity:
        digest, options = hashlib.sha256(), self._options
        for path in self._files:
            with path.open("rb") as file:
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
