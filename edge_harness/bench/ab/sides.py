"""Turn each side's settings into a route."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...config.profile import ROUTE_KEYS
from ...config.secrets import scrub
from ...config.settings import OPTIONS, dashed, parse_value
from ...config.values import suggest
from ...errors import BadInput, Refused
from ...routes.resolve import ResolvedRoute, resolve
from ...routes.route import SERVER_ROUTE
from ...routes.table import Config, load_config, with_keys
from ...tasks.pipeline.route import with_pipeline
from ...tasks.text.workload import default_lengths

_FOR_BOTH_SIDES = (
    *("history", "host", "clean_window", "retries", "warmup_runs"),
    *("signals", "max_foreign_cpu", "poll", "confirm", "window_timeout"),
)


def parse_assignments(assignments: Iterable[str], option: str) -> dict[str, object]:
    """Parse the NAME=VALUE items of --a or --b. A name that takes several values may repeat."""
    values = defaultdict[str, list[str]](list)
    for assignment in assignments:
        name, is_assignment, value = assignment.partition("=")
        if not is_assignment:
            shown = scrub(assignment, [])
            raise BadInput(f'{option} takes NAME=VALUE, such as threads=2, not "{shown:.80}".')
        values[name.strip().lstrip("-").replace("-", "_")].append(value)
    return {name: _typed(name, each) for name, each in values.items()}


def _typed(name: str, values: list[str]) -> object:
    """Return the values in the form that the host profile would give them."""
    name = name.rpartition(".")[2]  # A pipeline's setting is STAGE.SETTING.
    option = OPTIONS.get(name)
    if name == "chat" or (option and option.metavar is None):
        return {"true": True, "false": False}.get(values[-1].lower(), values[-1])
    repeats = option.repeats if option else name in ("env", "provider_options")
    return values if repeats and values[1:] else values[-1]


def label_of(own: Mapping[str, object]) -> str:
    """Return a side's own settings as text, without secrets."""
    words = [f"{dashed(name)}={it}" for name, value in own.items() for it in _items(value)]
    return scrub(" ".join(words), []) or "the shared settings"


def _items(value: object) -> Iterable[object]:
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    return value if isinstance(value, list | tuple) else [value]


def route_of_side(
    shared: Config, own: Mapping[str, object], option: str
) -> tuple[ResolvedRoute, Config]:
    """Resolve a side's route. Its own settings override the shared ones and the profile's."""

    def spell(name: str) -> str:
        return f"{option} {dashed(name)}" if name in own else shared.given.get(name, name)

    of_stages = {name: value for name, value in own.items() if "." in name}
    own = {name: value for name, value in own.items() if name not in of_stages}
    for name in own:
        if name in _FOR_BOTH_SIDES:
            raise BadInput(f"{spell(name)}: both sides share this setting. Give it on its own.")
        if name not in OPTIONS and name not in ROUTE_KEYS:
            hint = suggest(dashed(name), map(dashed, [*OPTIONS, *ROUTE_KEYS]))
            raise BadInput(f'{option}: there is no setting "{dashed(name):.80}". {hint}')
    keys = {it: parse_value(ROUTE_KEYS[it], own[it], spell(it)) for it in own if it in ROUTE_KEYS}
    given = {name: value for name, value in own.items() if name in OPTIONS}
    if base := keys.pop("base", SERVER_ROUTE if "url" in given else None):
        given.setdefault("route", base)
    config = load_config({**shared.options, **given}, spell)
    if keys and config.has_pipeline:
        key = next(iter(keys))
        raise BadInput(f"{spell(key)}: name the pipeline's stage, as in STAGE.{dashed(key)}=VALUE.")
    config = with_pipeline(config, of_stages, option)
    name, *others = config.selected_routes()
    if others or config.models[name][1:]:
        raise BadInput(
            "Each side of ab runs one model on one route. "
            "Name them as in --a route=ort-cpu --b route=torch-cpu, or --a model=X --b model=Y."
        )
    spec, settings = with_keys(config.routes[name], keys), config.route_settings[name]
    if "python" in keys and os.environ.get(variable := spec.variable("PYTHON")):
        raise BadInput(f"{variable} would override {spell('python')}. Unset that variable.")
    shared_dims = shared.route_settings.get(name, shared.settings).dim
    settings = replace(settings, dim={**shared_dims, **settings.dim})
    if settings.graph and "model" not in own and not config.has_pipeline:
        settings = replace(settings, model=str(settings.graph))
    if "concurrency" not in config.given:  # The default and the profile's list are for sweeps.
        settings = replace(settings, concurrency=(1,))
    route = resolve(spec, settings)
    if route.refusal:
        raise Refused(route.refusal)
    return route, config


def with_same_lengths(
    routes: Sequence[ResolvedRoute], owns: Sequence[Mapping[str, object]]
) -> list[ResolvedRoute]:
    """Give the sides requests of the same lengths, except for a length that a side names itself.

    Otherwise each would take the default of its device, or the lengths in its route's table.
    """
    settings = [route.settings for route in routes]
    for name, default in default_lengths(*routes).items():
        sharing = [at for at, own in enumerate(owns) if name not in own]
        configured = (getattr(settings[at], name) for at in sharing)
        shared: dict[str, Any] = {name: next(filter(any, configured), default)}
        for at in sharing:
            settings[at] = replace(settings[at], **shared)
    return [replace(route, settings=settings[at]) for at, route in enumerate(routes)]
