"""Turn --pipeline into one route, so that the rest of the harness treats a pipeline as one case."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ...backends.backend import Backend
from ...config.settings import Settings
from ...errors import BadInput, Refusal
from ...planning.plan import Plan
from ...routes.resolve import ResolvedRoute, resolve_named
from ...routes.route import Route
from ...routes.table import Config, load_config, with_keys
from ...worker.wire.device import Device
from .file import StageTable, read_stages, with_changes

if TYPE_CHECKING:
    from ...sessions.text import TextEngine

PIPELINE = "pipeline"
"""The name of the route and of the task."""

_OF_ONE_MODEL = ("model", "url", "task", "reference", "tokenizer")


@dataclass(frozen=True)
class StageConfig:
    """A stage's table, merged with the run's options and the host profile."""

    table: StageTable
    config: Config
    """A configuration that selects only the stage's route."""

    @property
    def spec(self) -> Route:
        return self.config.routes[self.config.settings.route[0]]

    @property
    def settings(self) -> Settings:
        return self.config.route_settings[self.spec.name]


@dataclass(frozen=True)
class PipelineRoute(ResolvedRoute):
    stages: tuple[tuple[StageTable, ResolvedRoute], ...] = field(default=(), repr=False)


class PipelineBackend(Backend):
    """The owner of a pipeline's route. The stages' own backends do the work."""

    routes = ()

    def __init__(self, stages: list[StageConfig]) -> None:
        self.stages = stages
        unused = ({*it.table.settings, *it.spec.backend.ignored_settings} for it in stages)
        self.ignored_settings = frozenset(set.intersection(*unused) - {"model", "data"})

    def resolve(self, spec: Route, settings: Settings, quick: bool) -> PipelineRoute:
        routes = [resolve_named(stage.config, stage.spec.name) for stage in self.stages]
        return self.joined(spec, settings, routes)

    def joined(self, spec: Route, settings: Settings, routes: list[ResolvedRoute]) -> PipelineRoute:
        """Return the pipeline's route, given each stage's."""
        stages = tuple(zip((stage.table for stage in self.stages), routes, strict=True))
        kinds = "+".join(dict.fromkeys(route.device.kind for route in routes))
        device = Device(kinds, emulated=any(route.emulated for route in routes))
        missing = (in_stage(table.name, route.refusal) for table, route in stages if route.refusal)
        return PipelineRoute(spec, settings, device, refusal=next(missing, None), stages=stages)

    async def open_text(self, plan: Plan) -> "TextEngine":
        raise BadInput("A pipeline has no text engine of its own. Use the edge_model fixture.")


def in_stage(name: str, refusal: Refusal) -> Refusal:
    return replace(refusal, message=f'Stage "{name}": {refusal.message}')


def with_pipeline(
    config: Config, changes: Mapping[str, object] | None = None, option: str = ""
) -> Config:
    """Return the configuration with the pipeline as its only route, if it names a pipeline.

    `changes` are the STAGE.SETTING values that `option` gave.
    """
    if not (config.settings.pipeline and config.has_pipeline):
        for key in changes or ():
            raise BadInput(f"{option} {key:.80}: STAGE.SETTING needs --pipeline.")
        return config
    for name in filter(config.given.__contains__, _OF_ONE_MODEL):
        raise BadInput(
            f"{config.given[name]} cannot be combined with a pipeline. "
            f'Set "{name}" in the stage that it is for.'
        )
    path = config.settings.pipeline
    tables = with_changes(read_stages(path), changes or {}, option)
    stages = [_configure(config, table, is_first=table is tables[0]) for table in tables]
    # The variables are here only so that their secrets are kept out of the records.
    variables = {name: value for stage in stages for name, value in stage.spec.env.items()}
    spec = Route(PIPELINE, {"cpu": None}, env=variables, owner=PipelineBackend(stages))
    data = stages[0].settings.data
    settings = replace(config.settings, route=(PIPELINE,), model=str(path), data=data, task=None)
    return replace(
        config,
        settings=settings,
        routes={PIPELINE: spec},
        route_settings={PIPELINE: settings},
        models={PIPELINE: (settings.model,)},
    )


def _configure(shared: Config, table: StageTable, is_first: bool) -> StageConfig:
    """Merge a stage's settings over the options, and those over the host profile."""
    own = table.settings
    if is_first and "data" in shared.options:
        own["data"] = shared.options["data"]
    options = {**shared.options, **own}
    if "url" in own and "route" not in own:
        options.pop("route", None)
    try:
        config = load_config(options)
    except BadInput as error:
        raise BadInput(f'Stage "{table.name}": {error}') from None
    name, *others = config.selected_routes()
    if others or config.models[name][1:]:
        raise BadInput(f'Stage "{table.name}" must have one route and one model. Name them there.')
    settings = config.route_settings[name]
    # The profile's own reference or data is for the profile's own model.
    not_inherited = {"task", "reference", "tokenizer", *([] if is_first else ["data"])} - {*own}
    cleared: dict[str, Any] = {
        it: None for it in not_inherited if getattr(settings, it) == getattr(shared.settings, it)
    }
    settings = replace(settings, **cleared, only=(), max_num_seqs=settings.max_num_seqs or 1)
    return StageConfig(
        table,
        replace(
            config,
            settings=replace(config.settings, route=(name,)),
            routes={**config.routes, name: with_keys(config.routes[name], table.route_keys)},
            route_settings={**config.route_settings, name: settings},
        ),
    )
