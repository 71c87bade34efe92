"""Choose a model's precision on a route, predict its memory, and check that it fits."""

from collections.abc import Iterator
from dataclasses import replace

from ...errors import Refusal, Refused
from ...models.task_model import TaskModel
from ...planning.budget import Budget
from ...planning.ledger import memory_refusal
from ...planning.plan import Demand, Plan
from ...planning.target import Target
from ...routes.resolve import ResolvedRoute, masked
from .hooks import InferenceHooks

QUANTISED = ("a8w8", "a16w8")

_ONNX_DTYPES = ("float32", "float16", *QUANTISED)
_SHARE_OF_FLOAT32 = {"float16": 0.5, "bfloat16": 0.5, "a8w8": 0.25, "a16w8": 0.25}
_DTYPE_OF_PROBE = {"fp16": "float16", "a16w8": "a16w8", "a16w8-matmul": "a16w8"}
_BYTES_PER_THREAD = 1 << 20


def runs_onnx(route: ResolvedRoute) -> bool:
    return route.spec.backend.graph_family == "onnx"


def plan_model(
    task: InferenceHooks, route: ResolvedRoute, target: Target
) -> tuple[Plan, TaskModel | None]:
    """Return the plan, and the model's files if they could be read."""
    plan = Plan(
        route, tuple(filter(None, [route.refusal or masked(route)])), target=target, task=task.name
    )
    if not (session := route.spec.backend.program_session()):
        message, remedy = f"it cannot run {task.name}.", "Choose an ort- or torch- route."
        return replace(plan, refusals=(route.refusing("route_unavailable", message, remedy),)), None
    try:
        model = task.read_model(route.settings)
        task.options(
            model.configs, model.fallback_configs
        )  # This refuses what the task cannot run.
        task.check_route(route, model)
        dtype = _choose_dtype(route, model)
        budget = _budget(task, route, model, dtype, session.weight_copies, target)
    except Refused as refused:
        return replace(plan, refusals=(*plan.refusals, *refused.refusals)), None
    needs, limit = target.needs(budget.peak_bytes, budget.host_bytes), route.settings.memory_limit
    demands = [Demand(pool, size, target.ledger.free(pool, limit)) for pool, size in needs.items()]
    refusals = plan.refusals or tuple(_refusals(route, model, dtype, demands))
    refusals = tuple(replace(it, device=route.device.kind) for it in refusals)
    plan = replace(plan, dtype=dtype, budget=budget, demands=tuple(demands))
    return replace(plan, refusals=refusals, admitted=not refusals), model


def _choose_dtype(route: ResolvedRoute, model: TaskModel) -> str:
    if route.settings.dtype != "auto":
        return route.settings.dtype
    if model.graphs:
        return model.graph_dtype
    return _DTYPE_OF_PROBE.get(route.probe_format or "", "float32")


def _refusals(
    route: ResolvedRoute, model: TaskModel, dtype: str, demands: list[Demand]
) -> Iterator[Refusal]:
    name, offered = route.settings.model, _ONNX_DTYPES if runs_onnx(route) else route.spec.dtypes
    if model.graphs:
        offered = (model.graph_dtype, *(QUANTISED if model.graph_dtype == "float32" else ()))
    if model.graphs and not runs_onnx(route):
        message, remedy = f"it cannot load ONNX files such as {name}.", "Give the checkpoint."
        yield route.refusing("weight_format_unsupported", message, remedy)
    elif dtype not in offered:
        message, remedy = (
            f"it cannot run {name} in {dtype}.",
            f"Pass --dtype {' or '.join(offered)}.",
        )
        yield route.refusing("weight_format_unsupported", message, remedy)
    else:
        for short in (demand for demand in demands if demand.is_short):
            purpose = f"{name} in {dtype} on {route.name}"
            yield memory_refusal(purpose, short.name, short.needed_bytes, short.free_bytes or 0)


def _budget(
    task: InferenceHooks,
    route: ResolvedRoute,
    model: TaskModel,
    dtype: str,
    copies: float,
    target: Target,
) -> Budget:
    """Return the memory of the model's worker and its processor's. docs/tasks.md has the fit."""
    is_converted = not model.graphs or dtype != model.graph_dtype
    weights = int(model.weight_bytes * (_SHARE_OF_FLOAT32.get(dtype, 1) if is_converted else 1))
    activations, reserve = task.activation_bytes(model), route.spec.runtime_reserve
    if route.needs_static_shapes:
        weights *= task.sessions_per_graph(model)
    if route.uses_cpu_provider and not target.is_x86_linux:
        reserve *= 2  # The CPU routes' reserves have little margin.
    threads = route.settings.threads or target.cores
    runtime = reserve + threads * _BYTES_PER_THREAD + task.processor_bytes(model)
    extra = int((copies - 1) * task.load_bytes(model, weights))
    if not route.uses_cpu_provider:  # The provider builds its own copy of the weights.
        extra += weights
    if route.device.kind == "gpu_discrete":
        return Budget(weights, 0, 0, activations, 0, reserve // 2, host_bytes=runtime + extra)
    return Budget(weights, 0, 0, activations, 0, runtime, extra)
