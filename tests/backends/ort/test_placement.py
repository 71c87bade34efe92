"""The measurement itself, on evidence that is written out."""

import json
from dataclasses import replace

import pytest

from edge_harness.backends.ort.placement import measure_placement
from edge_harness.config.settings import Settings
from edge_harness.models.graphs.onnx_file import read_graph
from edge_harness.models.graphs.work import NodeWork, weigh_nodes
from edge_harness.routes.registry import installed_routes
from edge_harness.routes.resolve import ResolvedRoute
from edge_harness.sessions.placement import CpuOp
from edge_harness.worker.runtimes.ort.profile import read_kernels
from edge_harness.worker.wire.device import Device
from edge_harness.worker.wire.evidence import AssignedNode, Evidence, Kernel

QNN, VITISAI = (
    ResolvedRoute(installed_routes()[name], Settings(), Device("npu"))
    for name in ("ort-qnn", "ort-vitisai")
)
NPU = "QNNExecutionProvider"
WORK = [
    NodeWork("big", "MatMul", 900, is_quantised=True, outputs=("product",)),
    NodeWork("small", "Conv", 100, is_quantised=True, outputs=("filtered",)),
    NodeWork("a", "Relu", 0),
]
BOTH_RAN = [Kernel("fused", "Fused", NPU, 0.75), Kernel("rest", "Relu", "CPU", 0.25)]
# As on a real AMD NPU: one event of eight, under the name that the provider was registered with.
AMD_PROFILE = [
    Kernel("fused", "Fused", "vitisai", 0.939),
    *(Kernel(f"cast{n}", "QuantizeLinear", "CPUExecutionProvider", 0.061 / 7) for n in range(7)),
]


def placed(on_device, kernels=BOTH_RAN, work=WORK, route=QNN, opset=None):
    ours = route.spec.provider.name
    nodes = [AssignedNode(n.name, n.op, ours if n.name in on_device else "CPU") for n in work]
    return measure_placement(route, Evidence(nodes, kernels), work, opset)


def report(nodes=(), **counts):
    devices = {"all": sum(counts.values()), **counts}
    return {
        "deviceStat": [{"name": name, "nodeNum": count} for name, count in devices.items()],
        "nodeStat": [{"opType": op, "output": [made], "device": on} for op, made, on in nodes],
    }


def test_nodes_count_for_their_multiply_adds():
    seen = placed({"small", "a"})
    assert (seen.fraction, seen.basis) == (pytest.approx(0.1), "compute")
    assert (seen.node_fraction, seen.cpu_ops) == (pytest.approx(2 / 3), [CpuOp("MatMul", 1, 900)])


def test_a_provider_that_takes_nothing_has_a_measured_share_of_zero():
    seen = placed(set(), BOTH_RAN[1:])
    assert seen.fraction == 0
    assert not seen.is_at_least(0)
    assert [each.op for each in seen.cpu_ops] == ["MatMul", "Conv", "Relu"]


@pytest.mark.parametrize("kernels", [None, [], BOTH_RAN[1:]])
def test_an_assignment_that_no_run_confirms_is_unmeasured(kernels):
    assert placed({"big", "small", "a"}, kernels).fraction is None


def test_work_of_unknown_size_on_the_cpu_is_unmeasured():
    assert placed({"big"}, work=[*WORK, NodeWork("odd", "MatMul", None)]).fraction is None


@pytest.mark.parametrize(("name", "op"), [("big/MatMulAddFusion", "Gemm"), ("new", "FusedMatMul")])
def test_a_node_that_the_runtime_renamed_still_weighs_on_the_cpu(name, op):
    nodes = [AssignedNode("small", "Conv", NPU), AssignedNode(name, op, "CPU")]
    assert measure_placement(QNN, Evidence(nodes, BOTH_RAN), WORK).fraction == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("change", "opset", "cause"),
    [
        ({"dtype": "float64"}, 21, "data type"),
        ({}, 11, "export at opset 17"),
        ({"is_static": False}, 21, "free dimension"),
        ({"is_quantised": False}, 21, "not quantised"),
    ],
)
def test_the_likely_cause_is_named(change, opset, cause):
    seen = placed(set(), BOTH_RAN[1:], [replace(WORK[0], **change)], VITISAI, opset)
    assert cause in seen.cpu_ops[0].cause


def test_a_profile_alone_gives_a_share_of_time():
    seen = measure_placement(QNN, Evidence(None, BOTH_RAN), WORK)
    assert (seen.fraction, seen.basis) == (0.75, "time")


def test_a_profile_of_vitisai_counts_only_once_the_driver_confirms_the_npu():
    for submissions in (None, 0):
        seen = measure_placement(VITISAI, Evidence(None, AMD_PROFILE, submissions=submissions), [])
        assert seen.fraction is None
        assert "93.9% of time" in seen.reason
    seen = measure_placement(VITISAI, Evidence(None, AMD_PROFILE, submissions=3), [])
    assert (seen.fraction, seen.basis) == (pytest.approx(0.939), "time")


@pytest.mark.parametrize(
    ("counts", "share"),
    [
        ({"CPU": 713, "VITIS_EP_CPU": 1664}, 0),
        ({"CPU": 8, "NPU": 2356, "VITIS_EP_CPU": 13}, 0.991),
        ({"CPU": 1, "DPU": 3}, 0.75),
        ({"CPU": 24, "VAIML": 341}, 0.934),
    ],
)
def test_vitisais_own_cpu_is_the_cpu(counts, share):
    seen = measure_placement(VITISAI, Evidence(None, AMD_PROFILE, report=report(**counts)), WORK)
    assert (round(seen.fraction, 3), seen.basis) == (share, "nodes")


def test_a_report_that_lists_its_nodes_is_weighed_too():
    nodes = [("MatMul", "product", "VITIS_EP_CPU"), ("Conv", "filtered", "NPU")]
    said = report(nodes, NPU=1, VITIS_EP_CPU=1)
    seen = measure_placement(VITISAI, Evidence(None, AMD_PROFILE, report=said), WORK)
    assert (seen.fraction, seen.basis) == (pytest.approx(0.1), "compute")


def test_an_unknown_device_in_a_report_is_neither_the_npu_nor_the_cpu():
    def share(said):
        return measure_placement(VITISAI, Evidence(None, AMD_PROFILE, report=said), WORK).fraction

    assert share(report(NPU=99, XDNA9=1)) is None
    assert share(report([("MatMul", "product", "XDNA9")], NPU=1)) is None
    assert share(report(NPU=99, XDNA9=0)) == 1


def test_custom_operators_that_use_the_npu_are_not_counted_as_the_cpu():
    for submissions, share in ((4, None), (0, 0)):
        evidence = Evidence(None, AMD_PROFILE[1:], submissions=submissions)
        assert measure_placement(VITISAI, evidence, []).fraction == share


def test_a_precompiled_graph_that_is_split_with_the_cpu_gives_a_share_of_time():
    work = [*WORK, NodeWork("compiled", "EPContext", None)]
    split, whole = placed({"compiled"}, work=work), placed({"compiled", "big", "small"}, work=work)
    assert (split.fraction, split.basis) == (0.75, "time")
    assert (whole.fraction, whole.basis) == (1, "compute")


def test_an_if_node_does_not_count_the_time_of_its_branch_again(tmp_path):
    def event(op, provider, start, duration):
        timing = {"cat": "Node", "name": f"{op}_kernel_time", "ts": start, "dur": duration}
        return {**timing, "args": {"op_name": op, "provider": provider}}

    events = [
        event("Fused", NPU, 105, 90),
        event("If", "CPU", 100, 96),
        event("Add", "CPU", 200, 4),
    ]
    (profile := tmp_path / "profile.json").write_text(json.dumps(events))
    seen = measure_placement(QNN, Evidence(None, read_kernels(profile)), [])
    assert seen.fraction == pytest.approx(0.9)


def test_a_report_left_by_another_session_proves_nothing():
    evidence = Evidence(None, AMD_PROFILE[1:], report=report(NPU=9))
    assert measure_placement(VITISAI, evidence, WORK).fraction == 0


def test_a_real_decoder_is_weighed_from_its_inputs_shapes(tiny_model):
    work = weigh_nodes(read_graph(tiny_model / "model.onnx"), {"input_ids": [1, 8]})

    layer = 8 * 64 * (128 + 64 + 3 * 128) + 2 * 8 * 8 * 64
    assert sum(node.multiply_adds for node in work) == 2 * layer + 64 * 257
