"""Decide, before anything large is downloaded or loaded, whether a model can run on a route."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

from ..config.settings import dashed
from ..errors import BadInput, Refusal, Refused
from ..models.checkpoint import Checkpoint
from ..models.model import Model, read_model
from ..routes.inventory import read_inventory
from ..routes.registry import installed_routes
from ..routes.resolve import ResolvedRoute, masked
from ..routes.route import ENGINE_FEATURES
from ..routes.table import Config
from .budget import Workload
from .choices import choices_here, names_routes, recorded_choices
from .device_lock import DEVICE_LOCKS
from .fit import Fit
from .plan import Plan
from .precision import choose_dtype, format_refusal
from .support import tokenizer_refusal
from .target import Target, target_of

DEFAULT_CONTEXT = 4096

_Reader = Callable[[str], Model | Refused]
TaskPlanner = Callable[[ResolvedRoute, Target], Plan | None]
"""A function that plans a model of another task, and returns None for text generation."""


def choose_plan(
    config: Config, to_run: bool = True, by_task: TaskPlanner = lambda *_: None
) -> Plan:
    """Return the plan of the first route that admits the model, trying fast devices first.

    With `to_run=False`, planning waits neither for a runtime to load nor for another run, and
    uses the host in --hardware if that option is given.
    """
    hardware = None if to_run else config.settings.hardware
    if hardware:
        choices = recorded_choices(config, read_inventory(hardware))
    else:
        choices = choices_here(config, quick=not to_run)
    read, make = cache(_read), _plan_or_wait if to_run else _plan
    plans: list[Plan] = []
    refusals: list[Refusal] = []
    for choice in choices:
        if isinstance(choice, Refusal):
            refusals.append(choice)
            continue
        route, target = choice
        plan = Plan(route, (route.refusal,), target=target) if route.refusal else None
        plan = plan or by_task(route, target) or make(route, target, read)
        if plan.admitted:
            skipped = tuple(dict.fromkeys(refusals))
            return _with_digests(replace(plan, refusals=skipped, skipped=skipped))
        plans.append(plan)
        refusals += plan.refusals
    if not plans:
        raise Refused(*refusals)
    # The most useful refusal is from an available route that supports the model. Put it last.
    nearest = max(plans, key=_closeness_to_running)
    if nearest.route.refusal and nearest.target and (names_routes(config) or hardware):
        where = nearest.route, nearest.target
        nearest = by_task(*where) or _plan(*where, read)  # Adds the budget.
    skipped = tuple(it for it in dict.fromkeys(refusals) if it not in nearest.refusals)
    return _with_digests(replace(nearest, refusals=skipped + nearest.refusals, skipped=skipped))


def make_plan(route: ResolvedRoute, default_sequences: int = 1) -> Plan:
    return _with_digests(_plan_or_wait(route, target_of(route), _read, default_sequences))


def text_refusal(route: ResolvedRoute) -> Refusal | None:
    """Return why an available route must not generate text. This is not a route failure."""
    if refusal := route.spec.backend.text_refusal(route):
        return refusal
    if route.emulated and not route.settings.emulated_text:
        remedy = "Use a real device, or pass --emulated-text."
        return route.refusing("emulated_device", "text on an emulator can take hours.", remedy)
    return None


def _lacking_features(route: ResolvedRoute) -> Iterator[Refusal]:
    """Refuse each unsupported engine option. Ignoring one would make the record wrong."""
    for name in ENGINE_FEATURES:
        if getattr(route.settings, name) and name not in route.spec.features:
            supporting = [it.name for it in installed_routes().values() if name in it.features]
            yield route.refusing(
                "no_runnable_device",
                f"its runtime does not support --{dashed(name)} on {route.device.kind}.",
                f"Remove that option, or choose --route {' or '.join(supporting)}.",
            )


def _plan_or_wait(route: ResolvedRoute, target: Target, read: _Reader, sequences: int = 1) -> Plan:
    """Make a plan. If memory is short and another run has the device, wait and plan again."""
    plan = _plan(route, target, read, sequences)
    is_short = any(it.code == "budget_exceeds_device" for it in plan.refusals)
    limit = route.settings.memory_limit
    exceeds_limit = limit and any(it.needed_bytes > limit for it in plan.demands[-1:])
    timeout_s = route.settings.load_timeout
    if is_short and not exceeds_limit and DEVICE_LOCKS.wait_if_busy(target.lock_name, timeout_s):
        return _plan(route, target, read, sequences)
    return plan


def _plan(route: ResolvedRoute, target: Target, read: _Reader, sequences: int = 1) -> Plan:
    if route.spec.backend.is_external:  # A server has loaded its model, so it needs no budget.
        stated = None if route.settings.dtype == "auto" else route.settings.dtype
        return Plan(route, tuple(filter(None, [route.refusal])), route.available, dtype=stated)
    refusal = route.refusal or masked(route) or text_refusal(route)
    refusals = [refusal] if refusal else list(_lacking_features(route))
    plan, model = Plan(route, (), target=target), read(route.settings.model)
    if isinstance(model, Refused):
        # A model's refusal gets no device, so it is reported once for all devices.
        return replace(plan, refusals=(*_with_device(route, refusals), *model.refusals))
    dtype = choose_dtype(route, model, target.device)
    workload = _workload(route, model, target, sequences)
    fit = Fit(route, model.weights, dtype, workload, target, model)
    refusals += filter(None, [format_refusal(route, model, target.device)])
    support = None
    if isinstance(model.weights, Checkpoint) and not refusals:
        support = route.spec.backend.checkpoint_support(route, model.weights)
        refusals += filter(None, [support.refusal])
    refusals = refusals or list(fit.refusals())
    refusals = refusals or list(filter(None, [tokenizer_refusal(route, model)]))
    return replace(
        plan,
        refusals=_with_device(route, refusals),
        admitted=not refusals,
        model=model,
        dtype=dtype,
        workload=fit.workload,
        budget=fit.budget,
        demands=() if route.refusal else fit.demands,
        support=support,
        offload=None if route.refusal else fit.offload,
    )


def _read(name: str) -> Model | Refused:
    try:
        return read_model(name)
    except Refused as refused:
        return refused


def _workload(route: ResolvedRoute, model: Model, target: Target, sequences: int) -> Workload:
    settings, limit = route.settings, model.architecture.context_limit
    if (settings.max_model_len or 0) > limit:
        raise BadInput(
            f"{settings.model} takes {limit} tokens at most. Lower --max-model-len; or, for a "
            "model with scaled RoPE, raise max_position_embeddings in its config."
        )
    context, chunk = settings.max_model_len or min(DEFAULT_CONTEXT, limit), 0
    if (switch := model.rope_switch()) and switch < context:
        chunk = switch + 1  # At LongRoPE's switch, one step computes the whole KV cache again.
    if not route.spec.chunks_prefill:
        chunk = context
    return Workload(
        max_model_len=context,
        max_num_seqs=settings.max_num_seqs or sequences,
        max_num_batched_tokens=max(settings.max_num_batched_tokens, chunk),
        threads=settings.threads or target.cores,
    )


def _with_device(route: ResolvedRoute, refusals: list[Refusal]) -> tuple[Refusal, ...]:
    return tuple(replace(refusal, device=route.device.kind) for refusal in refusals)


def _closeness_to_running(plan: Plan) -> tuple[bool, ...]:
    only_lacks_room = all(it.code == "budget_exceeds_device" for it in plan.refusals)
    return plan.route.available, only_lacks_room, plan.route.uses_cpu_provider


def _with_digests(plan: Plan) -> Plan:
    if not (plan.model and plan.route.settings.digest_weights):
        return plan
    return replace(plan, digests=plan.model.digests())
