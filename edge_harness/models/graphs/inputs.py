"""Validate the user's inputs for a graph, or generate inputs of the declared types."""

import math
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from ...config.values import format_size, suggest
from ...errors import BadInput
from ...machine.resources import host_ram
from ...worker.wire.tensors import Array, Tensors
from ..files import ARCHIVE_ERRORS
from .onnx_file import declared_shape, type_name

_SUPPORTED = {"bool", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_COPIES = 8  # The worker, the shared buffer and the random generator all make copies of an input.


def fed_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Return the inputs that need a value, which are the inputs without an initializer."""
    defaults = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in defaults]


def interface_of(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a small model that has only what is needed to check inputs."""
    names = {value.name for value in model.graph.input}
    defaults = [
        onnx.TensorProto(name=it.name) for it in model.graph.initializer if it.name in names
    ]
    return onnx.ModelProto(graph=onnx.GraphProto(input=model.graph.input, initializer=defaults))


def input_types(model: onnx.ModelProto) -> dict[str, str]:
    return {value.name: _type_of(value) for value in model.graph.input}


def is_supported(value: onnx.ValueInfoProto) -> bool:
    return _type_of(value) in _SUPPORTED


def check_types(model: onnx.ModelProto) -> None:
    for value in (*fed_inputs(model), *model.graph.output):
        if not is_supported(value):
            raise BadInput(
                f'"{value.name}" has the type {_type_of(value)}, but inputs and outputs must be '
                "numeric numpy tensors. Add a Cast node, or cut the graph before that point."
            )


def choose_inputs(
    model: onnx.ModelProto, dims: Mapping[str, int], given: Mapping[str, Array] | None
) -> Tensors:
    """Validate and return the given inputs, or generate inputs using the sizes in `dims`."""
    declared = {value.name: value for value in model.graph.input}
    shapes = {name: labelled_shape(value) for name, value in declared.items()}
    free = {dim for shape in shapes.values() for dim in shape or () if isinstance(dim, str)}
    sizes = dict(dims)
    if given is None:
        for name in sorted(sizes.keys() - free):
            hint = suggest(name, sorted(free)) if free else "Leave out --dim."
            raise BadInput(f'The graph has no free dimension "{name}". {hint}')
        random = np.random.default_rng(0)
        return {it.name: _generate(it, shapes[it.name], sizes, random) for it in fed_inputs(model)}

    for name in sorted(given.keys() - declared.keys()):
        raise BadInput(f'The graph has no input "{name}". {suggest(name, declared)}')
    for value in fed_inputs(model):
        if value.name not in given:
            raise BadInput(f'--inputs lacks "{value.name}". Save each input under its own name.')
    return {
        name: _checked(declared[name], shapes[name], np.asarray(array), sizes)
        for name, array in given.items()
    }


def undeclared_inputs(given: Mapping[str, Array] | None) -> Tensors:
    """Validate and return the inputs for a TorchScript graph, which declares no inputs."""
    if given is None:
        raise BadInput("TorchScript does not declare its inputs. Give them with --inputs.")
    arrays = {name: np.asarray(array) for name, array in given.items()}
    for name, array in arrays.items():
        if (dtype := array.dtype.name) not in _SUPPORTED:
            raise BadInput(f'The input "{name}" is {dtype}. Convert it to a numeric type.')
    return {name: np.asarray(it, it.dtype.name, order="C") for name, it in arrays.items()}


def _type_of(value: onnx.ValueInfoProto) -> str:
    if not value.type.HasField("tensor_type"):
        return str(value.type.WhichOneof("value")).removesuffix("_type")
    return type_name(value.type.tensor_type.elem_type)


def labelled_shape(value: onnx.ValueInfoProto) -> list[int | str] | None:
    """Return the declared shape, or None. An unnamed free dimension gets the name INPUT:AXIS."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        f"{value.name}:{axis}" if dim == "" or (isinstance(dim, int) and dim < 0) else dim
        for axis, dim in enumerate(declared_shape(value))
    ]


def _generate(
    value: onnx.ValueInfoProto,
    declared: list[int | str] | None,
    sizes: dict[str, int],
    random: np.random.Generator,
) -> Array:
    if declared is None:
        raise BadInput(f'The input "{value.name}" declares no shape. Give it with --inputs.')
    if unset := [dim for dim in declared if isinstance(dim, str) and dim not in sizes]:
        options = " ".join(f"--dim {dim}=N" for dim in dict.fromkeys(unset))
        raise BadInput(
            f'The input "{value.name}" has the free dimension "{unset[0]}". '
            f"Set its size with {options}, or pass --inputs."
        )
    shape = [sizes[dim] if isinstance(dim, str) else dim for dim in declared]
    dtype = np.dtype(_type_of(value))
    _check_fits_in_ram(f'The input "{value.name}"', math.prod(shape) * dtype.itemsize)
    if "mask" in value.name and dtype.kind != "b":
        return np.ones(shape, dtype)
    if dtype.kind == "f":
        return np.asarray(random.standard_normal(shape), dtype)
    # Wide integers are usually indices, and 0 and 1 are valid in any lookup table.
    high = np.iinfo(dtype).max if dtype.kind != "b" and dtype.itemsize <= 2 else 1
    return np.asarray(random.integers(0, high, shape, endpoint=True), dtype)


def _checked(
    value: onnx.ValueInfoProto,
    declared: list[int | str] | None,
    array: Array,
    sizes: dict[str, int],
) -> Array:
    name, dtype = value.name, _type_of(value)
    if array.dtype.name != dtype:
        raise BadInput(f'"{name}" is {array.dtype.name}, but the graph takes {dtype}. Convert it.')
    if declared is not None:
        expected = [
            sizes.setdefault(dim, size) if isinstance(dim, str) else dim
            for dim, size in zip(declared, array.shape, strict=False)
        ]
        if len(declared) != array.ndim or tuple(expected) != array.shape:
            fixed = "".join(f", {dim}={sizes[dim]}" for dim in declared if dim in sizes)
            raise BadInput(
                f'"{name}" has the shape {list(array.shape)}, but the graph takes '
                f"{declared}{fixed}. Reshape it."
            )
    return np.asarray(array, dtype, order="C")


def read_npz(path: Path) -> Tensors:
    try:
        with zipfile.ZipFile(path) as archive:
            _check_fits_in_ram(str(path), sum(entry.file_size for entry in archive.infolist()))
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except (*ARCHIVE_ERRORS, OSError, ValueError, MemoryError) as error:
        raise BadInput(
            f"{path} is not a usable .npz ({error}). Save plain arrays with numpy.savez."
        ) from None


def write_npz(path: Path, tensors: Mapping[str, Array]) -> None:
    """Save the tensors. `numpy.savez` would take a tensor named "file" for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)


def sample_files(folder: Path) -> list[Path]:
    """Return the folder's .npz files, without hidden ones such as macOS adds to an archive."""
    try:
        files = [it for it in sorted(folder.iterdir()) if it.suffix.lower() == ".npz"]
    except OSError as error:
        raise BadInput(f"Cannot read --inputs {folder} ({error.strerror}).") from None
    if not (files := [it for it in files if not it.name.startswith(".")]):
        raise BadInput(f"--inputs {folder} has no .npz file. Save each sample with numpy.savez.")
    return files


def _check_fits_in_ram(what: str, size: int) -> None:
    if size * _COPIES > (host_ram().available_bytes or 0):
        raise BadInput(f"{what} needs {format_size(size)}, too much for this host. Reduce it.")
