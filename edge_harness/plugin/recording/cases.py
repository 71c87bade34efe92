"""The cases of a run: each selected route with each of its models."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import PureWindowsPath
from typing import NoReturn

from ...errors import BadInput, HarnessError
from ...results.record import Kind
from ...routes.resolve import resolve
from ...routes.table import Config
from ...tasks.task import Case, case_on
from .items import CaseKey


class Cases:
    def __init__(self, config: Config, abort: Callable[[HarnessError], NoReturn]) -> None:
        self._config, self._abort = config, abort
        self.resolved: dict[CaseKey, Case] = {}

    def __getitem__(self, key: CaseKey) -> Case:
        """Return the case. Its route is resolved on first use."""
        if key not in self.resolved:
            settings = replace(self._config.route_settings[key.route], model=key.model)
            try:
                self.resolved[key] = case_on(resolve(self._config.routes[key.route], settings))
            except BadInput as error:
                self._abort(error)
        return self.resolved[key]

    @cached_property
    def in_order(self) -> list[CaseKey]:
        """The cases' keys, in the order in which they run."""
        return [key for route in self._config.selected_routes() for key in self._keys_of(route)]

    def check_settings(self, case: Case, has_run: bool) -> None:
        """Raise BadInput if the case's settings are wrong. Abort the run if no case can run."""
        if error := _settings_error(case):
            others = (it for it in self.resolved.values() if it is not case and it.route.available)
            if not has_run and all(map(_settings_error, others)):
                self._abort(error)
            raise error

    def ignored_by(self, key: CaseKey, kind: Kind) -> dict[str, str]:
        """Return the settings that have no effect on the case, each with the reason."""
        case = self[key]
        ignored = dict.fromkeys(case.task.ignored_settings, f"on a {case.task.name} model")
        if kind == "benchmark":
            ignored["only"] = "on benchmarks"
        ignored["hardware"] = 'outside "edge-harness plan"'
        return {**ignored, **self._config.ignored_on(key.route)}

    def _keys_of(self, route: str) -> list[CaseKey]:
        models = self._config.models_on(route)
        if len(models) == 1:
            return [CaseKey(route, models[0], route)]
        names = [re.sub(r"[^A-Za-z0-9_.-]", "_", PureWindowsPath(model).name) for model in models]
        if len(set(names)) < len(names):
            names = [f"{name}-{number}" for number, name in enumerate(names, 1)]
        keys = [CaseKey(route, it, f"{route}-{names[at]}") for at, it in enumerate(models)]
        # A server may resolve several model names to its only model. Keep one case for them.
        return list({self[key].route.settings.model: key for key in keys}.values())


def _settings_error(case: Case) -> BadInput | None:
    try:
        case.check_settings()
    except BadInput as error:
        return error
    return None
