import pytest

from edge_harness.config.settings import Settings
from edge_harness.routes.registry import installed_routes
from edge_harness.routes.resolve import ResolvedRoute
from edge_harness.sessions.trace import measure_trace
from edge_harness.worker.wire.device import Device
from edge_harness.worker.wire.evidence import Operator, Trace


def measure(route, operators, layers=0, **fallbacks):
    resolved = ResolvedRoute(installed_routes()[route], Settings(), Device("gpu_discrete"))
    trace = Trace(operators and [Operator(*each) for each in operators], fallbacks)
    return measure_trace(resolved, trace, layers)


@pytest.mark.parametrize("route", ["torch-cuda", "vllm-cuda", "win-cuda"])
def test_work_counts_and_the_number_of_operators_does_not(route):
    seen = measure(route, [("add", "cuda", 0)] * 30 + [("mm", "cuda", 100), ("mm", "cpu", 900)])

    assert (seen.fraction, seen.basis) == (0.1, "compute")
    assert [(each.op, each.count) for each in seen.cpu_ops] == [("mm", 1)]


@pytest.mark.parametrize("route", ["vllm-cpu", "vllm-cuda", "win-cuda"])
def test_without_a_trace_nothing_is_measured(route):
    assert measure(route, None).fraction is None


def test_a_trace_that_saw_only_the_head_is_no_measurement():
    head = [("mm", "cuda", 10**9)]
    assert measure("vllm-cuda", head, layers=30).fraction is None
    assert measure("vllm-cuda", head * 30, layers=30).fraction == 1


def test_a_fallback_counts_as_the_cpu_though_its_result_is_on_the_gpu():
    operators = [("mm", "privateuseone", 25), ("addmm", "privateuseone", 75)]

    assert measure("torch-dml", operators).fraction == 1
    assert measure("torch-dml", operators, addmm=True).fraction == 0.25
    assert measure("torch-dml", operators, sgn=False).fraction == 1
    assert measure("torch-dml", operators, bmm=True).fraction is None
