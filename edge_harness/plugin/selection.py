"""Which of the collected tests run, in what order, and which of the others will be missed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NoReturn

import pytest

from ..config.values import suggest
from ..errors import BadInput, HarnessError
from ..routes.route import CRITERIA
from ..routes.table import Config
from .items import applies, kind_of, markers_of, name_of, position_of, route_of


class Selection:
    def __init__(self, config: Config, abort: Callable[[HarnessError], NoReturn]) -> None:
        self._config, self._abort = config, abort
        self._deselected: list[pytest.Item] = []
        self._files: dict[tuple[str, str], set[str]] = defaultdict(set)

    def arrange(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        self._check_scopes(config)
        routes = self._config.selected_routes()
        ours = [item for item in items if route_of(item)]
        for item in ours:
            self._files[kind_of(item), name_of(item)].add(_file_of(item))
        # One route after another, so that only one model is ever in memory.
        ours.sort(key=lambda item: (routes.index(route_of(item) or ""), position_of(item)))
        if left_out := [item for item in ours if not self._in_scope(item)]:
            config.hook.pytest_deselected(items=left_out)
        others = [item for item in items if not route_of(item)]
        items[:] = [*others, *filter(self._in_scope, ours)]

    def distinction(self, item: pytest.Item) -> dict[str, str]:
        """The param that keeps it out of the series of a namesake in another file."""
        return (
            {"file": _file_of(item)} if len(self._files[kind_of(item), name_of(item)]) > 1 else {}
        )

    def note_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected += (it for it in items if route_of(it) and kind_of(it) == "criterion")

    def dropped_criteria(self, route: str) -> list[str]:
        """The user's own that were deselected, though they have a marker that is to be proved."""
        required = set(self._config.route_settings[route].only or ("m0",))
        dropped = [it for it in self._deselected if route_of(it) == route]
        names = [name_of(it) for it in dropped if required.intersection(markers_of(it))]
        return [name for name in names if name not in CRITERIA]

    def _check_scopes(self, config: pytest.Config) -> None:
        known = [line.partition(":")[0].partition("(")[0] for line in config.getini("markers")]
        for route in self._config.selected_routes():
            for marker in set(self._config.route_settings[route].only).difference(known):
                self._abort(
                    BadInput(f'--only: there is no marker "{marker}". {suggest(marker, known)}')
                )

    def _in_scope(self, item: pytest.Item) -> bool:
        only = self._config.route_settings[route_of(item) or ""].only
        if kind_of(item) == "benchmark":
            return applies(item, self._config.routes[route_of(item) or ""])
        return not only or bool({*only} & {*markers_of(item)})


def _file_of(item: pytest.Item) -> str:
    return item.nodeid.partition("::")[0]
