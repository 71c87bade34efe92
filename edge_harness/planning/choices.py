"""The routes and devices that a plan tries, in order: on this host, or on a recorded one."""

from collections.abc import Iterator

from ..config.settings import DEVICE_KINDS
from ..errors import Refusal
from ..machine.devices.survey import has_windows, survey
from ..machine.hardware import KIND_NAMES
from ..routes.candidates import candidates
from ..routes.inventory import Inventory, ListedDevice
from ..routes.resolve import ResolvedRoute
from ..routes.table import Config
from ..worker.wire.device import Device
from .target import Target, recorded_target, target_of

Choice = tuple[ResolvedRoute, Target] | Refusal
"""A route and its target, or a refusal that rules out a whole kind of device."""


def names_routes(config: Config) -> bool:
    return bool(config.settings.route or config.settings.url) and not config.all_routes_selected


def choices_here(config: Config, quick: bool) -> Iterator[Choice]:
    """Yield the choices on this host. No runtime is started for a device kind that is absent."""
    settings = config.settings
    if names_routes(config) or settings.device or settings.prefer:
        routes = candidates(config, DEVICE_KINDS, for_text=True, quick=quick)
        yield from ((route, target_of(route)) for route in routes)
        return
    host = survey()
    for kind in DEVICE_KINDS:
        count = len(host.of_kind(kind))
        is_unlisted = settings.allow_emulated or (kind == "npu" and has_windows())
        if kind != "cpu" and (refusal := _ruled_out(config, kind, bool(count or is_unlisted))):
            yield refusal
            continue
        devices = [kind, *(f"{kind}:{number}" for number in range(1, count))]
        for route in candidates(config, devices, for_text=True, quick=quick):
            if not count or any(it.suits(route.spec.vendor) for it in host.of_kind(kind)):
                yield route, target_of(route)


def recorded_choices(config: Config, host: Inventory) -> Iterator[Choice]:
    """Yield the choices on the host that a --hardware file describes."""
    settings, named = config.settings, names_routes(config)
    models = {name: own.model for name, own in config.route_settings.items()}
    suitable = [name for name, spec in config.routes.items() if spec.backend.is_for(models[name])]
    names = config.selected_routes() if named else suitable
    ordered = sorted(host.devices, key=lambda it: not _matches(it, settings.prefer))
    if named:
        for name in names:
            kinds = list(config.routes[name].devices)
            usable = [it for it in ordered if _supports(config, name, it)]
            usable.sort(key=lambda it: (not _matches(it, settings.prefer), kinds.index(it.kind)))
            absent = ListedDevice(kinds[0], "", reason="That host has no such device.")
            yield from (_recorded(config, host, name, it) for it in usable or [absent])
        return
    preferred = [it.partition(":")[0] for it in (settings.device, settings.prefer) if it]
    for kind in preferred[:1] if settings.device else dict.fromkeys([*preferred, *DEVICE_KINDS]):
        devices = [it for it in ordered if it.kind == kind]
        pairs = [(name, it) for it in devices for name in names if _supports(config, name, it)]
        if refusal := _ruled_out(config, kind, bool(pairs)):
            yield refusal
        else:
            yield from (_recorded(config, host, *pair) for pair in pairs)


def _ruled_out(config: Config, kind: str, is_present: bool) -> Refusal | None:
    if kind in config.settings.mask:
        texts = f"Every {KIND_NAMES[kind]} is masked.", f"Remove {kind} from --mask."
    elif not is_present:
        texts = f"The host has no {KIND_NAMES[kind]}.", 'See "edge-harness devices".'
    else:
        return None
    return Refusal("no_runnable_device", *texts, kind)


def _matches(device: ListedDevice, wanted: str | None) -> bool:
    return wanted in (device.kind, device.id)


def _supports(config: Config, name: str, device: ListedDevice) -> bool:
    spec, wanted = config.routes[name], config.route_settings[name].device
    is_wanted = wanted is None or _matches(device, wanted)
    return device.kind in spec.devices and device.suits(spec.vendor) and is_wanted


def _recorded(config: Config, host: Inventory, name: str, device: ListedDevice) -> Choice:
    seen = Device(device.kind, name=device.name or None, emulated=device.emulated)
    route = ResolvedRoute(config.routes[name], config.route_settings[name], seen)
    if not device.runnable or (device.routes is not None and name not in device.routes):
        why = device.missing_routes.get(name) or device.reason or "the route is not set up."
        remedy = "Fix the problem on that host, and create the --hardware file again."
        route = route.missing(f"it does not run on that host's {device.kind}: {why}", remedy)
    elif device.emulated and not route.settings.allow_emulated:
        route = route.missing(
            "the device is emulated.", "Pass --allow-emulated.", "emulated_device"
        )
    return route, recorded_target(host, device, name)
