"""Write a fault as a folder that ONNX Runtime runs alone, for a vendor's bug tracker."""

import math
from pathlib import Path

import onnx

from ....models.graphs.cutting import Cuttable, move_weights
from ....models.graphs.inputs import write_npz
from ....models.graphs.onnx_file import graphs_within, nodes_within, weights_within
from .findings import Reproducer
from .workbench import FaultCut, whole

_ONE_FILE_BYTES = 1 << 30
_NOT_WEIGHTS = (onnx.TensorProto.INT64, onnx.TensorProto.BOOL)  # These are shapes and masks.


async def write_reproducer(finding: FaultCut, folder: Path, runs: int) -> Reproducer:
    values, cone = finding.tensors(), finding.cone
    # The reference's output can have another type than the cut's.
    known = cone.inputs if finding.fault.kind in ("export", "quantisation") else values
    cut = finding.graph.cut(cone, {name: values[name] for name in known})
    weight_bytes = _weight_bytes(cut)
    folder.mkdir(parents=True)
    graph, inputs, expected = (folder / it for it in ("model.onnx", "inputs.npz", "expected.npz"))
    write_npz(inputs, {value.name: values[value.name] for value in cut.graph.input})
    write_npz(expected, {name: values[name] for name in cone.outputs})
    _save(finding.graph, cut, graph)
    script = await finding.session.write_script(folder, finding.fault.least_snr_db, runs)
    return Reproducer(graph, inputs, expected, script, bool(weight_bytes), weight_bytes)


def save_whole(graph: Cuttable, path: Path) -> None:
    """Save the graph with the inputs and outputs that it declares, and their free dimensions."""
    cut, declared = graph.cut(whole(graph), {}), graph.model.graph
    del cut.graph.input[:], cut.graph.output[:]
    cut.graph.input.extend(value for value in declared.input if value.name in graph.fed)
    cut.graph.output.extend(declared.output)
    path.parent.mkdir(parents=True, exist_ok=True)
    _save(graph, cut, path)


def _save(graph: Cuttable, cut: onnx.ModelProto, path: Path) -> None:
    """Save the cut with its own weights, in one file unless it is too large for that."""
    if _weight_bytes(cut) > _ONE_FILE_BYTES:
        onnx.save(move_weights(cut, graph.folder, path.with_suffix(".onnx.data")), path)
    else:
        onnx.save(graph.with_weights(cut), path)


def _weight_bytes(cut: onnx.ModelProto) -> int:
    """Return the size of the tensors that may be trained values. A single number is not one."""
    # Trees and linear models of scikit-learn keep their weights in attributes.
    attributes = [it for node in nodes_within(cut.graph) for it in node.attribute]
    tensors = [
        *weights_within(cut.graph),
        *(it.values for graph in graphs_within(cut.graph) for it in graph.sparse_initializer),
        *(tensor for it in attributes for tensor in (it.t, it.sparse_tensor.values)),
        *(onnx.TensorProto(dims=[len(it.floats)], data_type=it.t.FLOAT) for it in attributes),
    ]
    return sum(
        count * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in tensors
        if (count := math.prod(tensor.dims)) > 1 and tensor.data_type not in _NOT_WEIGHTS
    )
