"""Decide, before anything large is downloaded or loaded, whether a model can run on a route."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

from ..config.settings import dashed
from ..errors import BadInput, Refusal, Refused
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
from .target import Target, target_of

DEFAULT_CONTEXT = 4096

_Reader = Callable[[str], Model | Refused]


def choose_plan(config: Config, to_run: bool = True) -> Plan:
    """The plan of the first route that admits the model: by default, on the fastest device.

    A plan that is not `to_run` waits neither for a runtime nor for another run, and may be for
    the host in --hardware.
    """
    hardware = None if to_run else config.settings.hardware
    if hardware:
        choices = recorded_choices(config, read_inventory(hardware))
    else:
        choices = choices_here(config, quick=not to_run)
    read, make = cache(_read), _plan_in_turn if to_run else _plan
    plans: list[Plan] = []
    refusals: list[Refusal] = []
    for choice in choices:
        if isinstance(choice, Refusal):
            refusals.append(choice)
            continue
        route, target = choice
        plan = Plan(route, (route.refusal,), target=target) if route.refusal else None
        plan = plan or make(route, target, read)
        if plan.admitted:
            return _with_digests(replace(plan, refusals=tuple(dict.fromkeys(refusals))))
        plans.append(plan)
        refusals += plan.refusals
    if not plans:
        raise Refused(*refusals)
    # The refusal of a route that is here and could run the model says the most, so it comes last.
    nearest = max(plans, key=_nearness)
    if nearest.route.refusal and nearest.target and (names_routes(config) or hardware):
        nearest = _plan(nearest.route, nearest.target, read)  # For its budget.
    others = [it for it in dict.fromkeys(refusals) if it not in nearest.refusals]
    return _with_digests(replace(nearest, refusals=(*others, *nearest.refusals)))


def make_plan(route: ResolvedRoute, default_sequences: int = 1) -> Plan:
    return _with_digests(_plan_in_turn(route, target_of(route), _read, default_sequences))


def text_obstacle(route: ResolvedRoute) -> Refusal | None:
    """Why a route that is here is not asked to generate text. That is no fault of the route."""
    if refusal := route.spec.backend.text_refusal(route):
        return refusal
    if route.emulated and not route.settings.emulated_text:
        return route.refusing(
            "emulated_device",
            "text on an emulator can take hours.",
            "Use a real device, or pass --emulated-text.",
        )
    return None


def _lacking_features(route: ResolvedRoute) -> Iterator[Refusal]:
    """Ignoring such an option would record a run as what it was not."""
    for name in ENGINE_FEATURES:
        if getattr(route.settings, name) and name not in route.spec.features:
            able = " or ".join(
                each.name for each in installed_routes().values() if name in each.features
            )
            yield route.refusing(
                "no_runnable_device",
                f"its runtime cannot do --{dashed(name)} on {route.device.kind}.",
                f"Leave that out, or choose --route {able}.",
            )


def _plan_in_turn(route: ResolvedRoute, target: Target, read: _Reader, sequences: int = 1) -> Plan:
    """Memory that another run holds on the device will come back, so it is worth waiting for."""
    plan = _plan(route, target, read, sequences)
    is_short = any(it.code == "budget_exceeds_device" for it in plan.refusals)
    limit = route.settings.memory_limit
    is_hopeless = limit and any(it.needed_bytes > limit for it in plan.demands[-1:])
    if (
        is_short
        and not is_hopeless
        and DEVICE_LOCKS.wait_if_busy(target.turn, route.settings.load_timeout)
    ):
        return _plan(route, target, read, sequences)
    return plan


def _plan(route: ResolvedRoute, target: Target, read: _Reader, sequences: int = 1) -> Plan:
    if route.spec.backend.is_external:  # It has loaded its model, so there is nothing to budget.
        stated = None if route.settings.dtype == "auto" else route.settings.dtype
        return Plan(route, tuple(filter(None, [route.refusal])), route.available, dtype=stated)
    obstacle = route.refusal or masked(route) or text_obstacle(route)
    refusals = [obstacle] if obstacle else list(_lacking_features(route))
    plan, model = Plan(route, (), target=target), read(route.settings.model)
    if isinstance(model, Refused):
        # No fault of this device's, so it is said once however many are tried.
        return replace(plan, refusals=(*_placed(route, refusals), *model.refusals))
    dtype = choose_dtype(route, model, target.device)
    fit = Fit(
        route, model.weights, dtype, _workload(route, model, target, sequences), target, model
    )
    refusals += filter(None, [format_refusal(route, model, target.device)])
    refusals = refusals or list(fit.refusals())
    return replace(
        plan,
        refusals=_placed(route, refusals),
        admitted=not refusals,
        model=model,
        dtype=dtype,
        workload=fit.workload,
        budget=fit.budget,
        demands=() if route.refusal else fit.demands,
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
    return Workload(
        max_model_len=settings.max_model_len or min(DEFAULT_CONTEXT, limit),
        max_num_seqs=settings.max_num_seqs or sequences,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        threads=settings.threads or target.cores,
    )


def _placed(route: ResolvedRoute, refusals: list[Refusal]) -> tuple[Refusal, ...]:
    return tuple(replace(refusal, device=route.device.kind) for refusal in refusals)


def _nearness(plan: Plan) -> tuple[bool, ...]:
    only_lacks_room = all(it.code == "budget_exceeds_device" for it in plan.refusals)
    return plan.route.available, only_lacks_room, plan.route.uses_cpu_provider


def _with_digests(plan: Plan) -> Plan:
    if not (plan.model and plan.route.settings.digest_weights):
        return plan
    return replace(plan, digests=plan.model.digests())
