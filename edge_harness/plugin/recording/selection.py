"""Select and order the collected tests, and track required tests that were deselected."""

from collections import defaultdict
from collections.abc import Callable
from typing import NoReturn

import pytest

from ...config.settings import CRITERIA
from ...config.values import suggest
from ...errors import BadInput, HarnessError
from ...routes.table import Config
from ..collection import COLLECTED
from .cases import Cases
from .items import (
    CaseKey,
    applies,
    case_of,
    kind_of,
    markers_of,
    name_of,
    position_of,
)


class Selection:
    def __init__(
        self, config: Config, cases: Cases, abort: Callable[[HarnessError], NoReturn]
    ) -> None:
        self._config, self._cases, self._abort = config, cases, abort
        self._files: dict[tuple[str, str], set[str]] = defaultdict(set)

    def arrange(self, config: pytest.Config, items: list[pytest.Item], keys: list[CaseKey]) -> None:
        """Filter and sort `items` in place. Tests that do not use the harness run first."""
        self._check_scopes(config)
        harness_tests = [it for it in items if case_of(it)]
        for item in harness_tests:
            self._files[kind_of(item), name_of(item)].add(_file_of(item))
        # Run the cases one after another, so that only one model is in memory at a time.
        harness_tests.sort(key=position_of)
        kept = [
            it
            for key in keys
            for it in harness_tests
            if case_of(it) == key and self._in_scope(it, key)
        ]
        if left_out := sorted({*harness_tests} - {*kept}, key=harness_tests.index):
            config.hook.pytest_deselected(items=left_out)
        items[:] = [*(item for item in items if not case_of(item)), *kept]

    def file_param(self, item: pytest.Item) -> dict[str, str]:
        """Return a `file` param if another file has a test of the same name, or else nothing."""
        is_duplicate = len(self._files[kind_of(item), name_of(item)]) > 1
        return {"file": _file_of(item)} if is_duplicate else {}

    def dropped_criteria(self, session: pytest.Session, key: CaseKey) -> list[str]:
        """Return the names of the user's criteria that the case needs, but that will not run."""
        only = self._config.route_settings[key.route].only
        ids = {item.nodeid for item in session.items}
        found = session.config.stash.get(COLLECTED, {}).values()
        dropped = [it for it in found if case_of(it) == key and it.nodeid not in ids]
        if only or not _may_drop_any_test(session.config):
            dropped = [it for it in dropped if {*(only or ("m0",))} & {*markers_of(it)}]
        names = [name_of(it) for it in dropped if kind_of(it) == "criterion"]
        return [name for name in names if name not in CRITERIA]

    def _check_scopes(self, config: pytest.Config) -> None:
        known = [line.partition(":")[0].partition("(")[0] for line in config.getini("markers")]
        for route in self._config.selected_routes():
            for marker in set(self._config.route_settings[route].only).difference(known):
                hint = suggest(marker, known)
                self._abort(BadInput(f'--only: there is no marker "{marker}". {hint}'))

    def _in_scope(self, item: pytest.Item, key: CaseKey) -> bool:
        only = self._config.route_settings[key.route].only
        if kind_of(item) == "benchmark":
            return applies(item, self._cases[key])
        return not only or bool({*only} & {*markers_of(item)})


def _may_drop_any_test(config: pytest.Config) -> bool:
    """Return whether tests are chosen by name or by past result, which can drop a criterion.

    With `-m m0`, the user has stated which tests make up the acceptance.
    """
    chooses = any(config.getoption(it, None) for it in ("lf", "stepwise", "keyword", "deselect"))
    return chooses and config.getoption("markexpr").strip() != "m0"


def _file_of(item: pytest.Item) -> str:
    return item.nodeid.partition("::")[0]
