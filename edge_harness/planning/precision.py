"""The data type in which a route would run a model, and whether the device supports it."""

from ..errors import Refusal
from ..machine.hardware import HostDevice
from ..models.checkpoint import VALUE_BYTES, Checkpoint
from ..models.decoder import UNKNOWN_DTYPE
from ..models.gguf.weights import GgufWeights
from ..models.model import Model
from ..routes.registry import installed_routes
from ..routes.resolve import ResolvedRoute
from ..routes.route import Route

_OLDEST_FOR_BFLOAT16 = 8.0


def choose_dtype(route: ResolvedRoute, model: Model, device: HostDevice) -> str:
    """Return the dtype to run in. Quantised checkpoints and exported models keep their own."""
    asked, weights = route.settings.dtype, model.weights
    if not isinstance(weights, Checkpoint):
        return asked if weights.dtype == UNKNOWN_DTYPE and asked != "auto" else weights.dtype
    if weights.quantisation or asked != "auto":
        return weights.quantisation or asked
    offered = dtypes_on(route.spec, device)
    if not route.spec.backend.keeps_dtype or "cpu" in route.spec.devices:
        return offered[0]
    return next(it for it in (weights.dtype, "float16", *offered) if it in offered)


def dtypes_on(spec: Route, device: HostDevice) -> list[str]:
    is_old = (device.compute_capability or _OLDEST_FOR_BFLOAT16) < _OLDEST_FOR_BFLOAT16
    return [it for it in spec.dtypes if not (is_old and it == "bfloat16")]


def format_refusal(route: ResolvedRoute, model: Model, device: HostDevice) -> Refusal | None:
    problem = route.spec.backend.format_problem(route, model) or _problem(route, model, device)
    return Refusal("weight_format_unsupported", *problem) if problem else None


def _problem(route: ResolvedRoute, model: Model, device: HostDevice) -> tuple[str, str] | None:
    asked, weights, name = route.settings.dtype, model.weights, model.files.name
    if not isinstance(weights, Checkpoint):
        if asked != "auto" and weights.dtype not in (asked, UNKNOWN_DTYPE):
            if isinstance(weights, GgufWeights):
                return f"{name} is in {weights.dtype}, not {asked}.", "Leave out --dtype."
            remedy = "Leave out --dtype, or give the model's checkpoint as --model."
            return f"{name} was exported as {weights.dtype}, not {asked}.", remedy
    elif weights.is_pickled:
        message = f"{name} has only pickled weights, which can run code and are never loaded."
        return message, "Save it as safetensors: load it in transformers and call save_pretrained."
    elif weights.quantisation:
        return _quantisation_problem(route, name, weights, device)
    elif asked not in ("auto", *(offered := dtypes_on(route.spec, device))):
        remedy = f"Pass --dtype {' or '.join(offered)}."
        return f"{route.name} does not run {asked} on {device.name}.", remedy
    return None


def _quantisation_problem(
    route: ResolvedRoute, name: str, weights: Checkpoint, device: HostDevice
) -> tuple[str, str] | None:
    scheme, needs, asked = weights.quantisation, route.spec.quantisations, route.settings.dtype
    supported = [each for each, need in needs.items() if _has(device, need)]
    if scheme in supported:
        if asked in ("auto", weights.dtype):
            return None
        return f"{name} keeps its format ({scheme}), and cannot be {asked}.", "Leave out --dtype."
    if need := needs.get(str(scheme)):
        what = need if isinstance(need, str) else f"compute capability {need}"
        message = f"{name} is quantised ({scheme}), which needs {what}, and {device.name} lacks it."
    else:
        message = f"{name} is quantised ({scheme}), which {route.name} does not support."
    floats = [it for it in dtypes_on(route.spec, device) if it in VALUE_BYTES]
    remedy = f"Give the unquantised checkpoint as --model, which it runs in {' or '.join(floats)}"
    remedy += f"; or one in {' or '.join(supported)}." if supported else "."
    others = [it for it in installed_routes().values() if it.name != route.name]
    able = [it.name for it in others if scheme in it.quantisations]
    return message, remedy + (f" {' and '.join(able)} can run {scheme}." if able else "")


def _has(device: HostDevice, need: float | str) -> bool:
    """Return whether the device meets the need. An unknown compute capability is accepted."""
    if isinstance(need, str):
        return need in device.instruction_sets
    return (device.compute_capability or need) >= need
