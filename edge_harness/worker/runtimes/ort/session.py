"""An ONNX Runtime session that records placement evidence."""

import tempfile
from pathlib import Path

import onnxruntime as ort

from ...wire.calls import GraphSource
from ...wire.evidence import AssignedNode, Evidence
from .profile import read_kernels
from .provider import ExecutionProvider, MakeOptions


def session_options(threads: int, optimise: bool = True) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 2
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def decoder_options(threads: int) -> ort.SessionOptions:
    options = session_options(threads)
    # ONNX Runtime keeps a memory pattern for each set of input shapes, and a decoder's shapes
    # change at every token.
    options.enable_mem_pattern = False
    return options


class ObservedSession:
    """A session that is profiled until `evidence` is called. Time the session only after that."""

    def __init__(
        self,
        graph: GraphSource,
        provider: ExecutionProvider,
        make_options: MakeOptions,
        profile_dir: str | None = None,
    ) -> None:
        self._provider = provider
        self._scratch = tempfile.TemporaryDirectory("-edge-harness", ignore_cleanup_errors=True)

        def observed() -> ort.SessionOptions:
            options = make_options()
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
            options.enable_profiling = True
            name = f"{Path(graph.path).stem}-{provider.name}"
            options.profile_file_prefix = str(Path(profile_dir or self._scratch.name, name))
            return options

        try:
            self.session = provider.open(graph, observed)
        except BaseException:
            self._scratch.cleanup()
            raise

    def evidence(self) -> Evidence:
        with self._scratch:
            kernels = read_kernels(Path(self.session.end_profiling()))
        evidence = Evidence(self._assignment(), kernels)
        sizes = (size for each in self.session.get_inputs() for size in each.shape)
        evidence.has_free_inputs = not all(isinstance(size, int) for size in sizes)
        self._provider.add_vendor_evidence(evidence)
        return evidence

    def _assignment(self) -> list[AssignedNode] | None:
        if not hasattr(self.session, "get_provider_graph_assignment_info"):  # Before 1.24.1.
            return None
        return [
            AssignedNode(node.name, node.op_type, subgraph.ep_name)
            for subgraph in self.session.get_provider_graph_assignment_info()
            for node in subgraph.get_nodes()
        ]
