"""Read an exported PyTorch graph's metadata from its archive, without unpickling anything."""

import json
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from ..files import ARCHIVE_ERRORS, unreadable

_PROGRAM = re.compile(r"(^|/)(serialized_exported_program|models/model)\.json$")
_SCRIPT_CONSTANTS, _SCRIPT_DATA = "/constants.pkl", "/data.pkl"
_LARGEST_DESCRIPTION = 256 << 20

# The ONNX name of each type code in torch._export.serde.schema.ScalarType.
_TYPES = {
    1: "UINT8",
    2: "INT8",
    3: "INT16",
    4: "INT32",
    5: "INT64",
    6: "FLOAT16",
    7: "FLOAT",
    8: "DOUBLE",
    12: "BOOL",
    13: "BFLOAT16",
}
_PRECISIONS = {"FLOAT16": "fp16", "BFLOAT16": "bf16"}
_STORAGES = {b"HalfStorage": "fp16", b"BFloat16Storage": "bf16"}


@dataclass(frozen=True)
class TorchFile:
    precision: str
    producer: str
    interface: onnx.ModelProto | None
    """The graph's inputs as an ONNX model. None for TorchScript, which declares no inputs."""


def is_torch_file(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"PK\x03\x04"
    except OSError:
        return False


def read_torch_file(path: Path) -> TorchFile:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            if program := next(filter(_PROGRAM.search, names), None):
                return _read_program(json.loads(_read(archive, program)))
            if any(name.endswith(_SCRIPT_CONSTANTS) for name in names):
                pickles = [it for it in names if it.endswith((_SCRIPT_CONSTANTS, _SCRIPT_DATA))]
                stored = b"".join(_read(archive, name) for name in pickles)
                found = (name for storage, name in _STORAGES.items() if storage in stored)
                return TorchFile(next(found, "fp32"), "TorchScript", None)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise unreadable(f"{path} is not a complete PyTorch graph ({error!r:.80}).") from None
    except ARCHIVE_ERRORS as error:
        raise unreadable(f"{path} is a damaged archive ({error}).") from None
    raise unreadable(f"{path} has no graph. Save one with torch.export.save or torch.jit.save.")


def _read(archive: zipfile.ZipFile, name: str) -> bytes:
    if archive.getinfo(name).file_size > _LARGEST_DESCRIPTION:
        raise ValueError(f"{name} is over {_LARGEST_DESCRIPTION >> 20} MiB")
    return archive.read(name)


def _read_program(program: dict[str, Any]) -> TorchFile:
    module = program["graph_module"]
    tensors = module["graph"]["tensor_values"]
    given = (
        it["user_input"]["arg"] for it in module["signature"]["input_specs"] if "user_input" in it
    )
    names = [each["as_tensor"]["name"] for each in given if "as_tensor" in each]
    inputs = [
        onnx.helper.make_tensor_value_info(
            name,
            getattr(onnx.TensorProto, _TYPES.get(tensors[name]["dtype"], "UNDEFINED")),
            [size.get("as_int") for size in tensors[name]["sizes"]],
        )
        for name in names
    ]
    types = {_TYPES.get(each["dtype"]) for each in tensors.values()}
    return TorchFile(
        precision=next((name for it, name in _PRECISIONS.items() if it in types), "fp32"),
        producer=f"torch.export {program.get('torch_version', '')}".strip(),
        interface=onnx.helper.make_model(onnx.helper.make_graph([], "interface", inputs, [])),
    )
