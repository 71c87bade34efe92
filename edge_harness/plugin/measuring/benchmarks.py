"""State shared by a session's benchmarks: the route's gate, and the engine's plan."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NoReturn

import pytest

from ...bench.cells import plan_for
from ...errors import HarnessError
from ...gate.gate import Gate
from ...planning.plan import Plan
from ...routes.resolve import ResolvedRoute
from ...tasks.task import Case
from ...tasks.text.task import TextCase
from ..recording.items import case_of, cell_of, uses
from ..recording.notes import Notes
from .gated import GatedTest


class Benchmarks:
    def __init__(self, abort: Callable[[HarnessError], NoReturn]) -> None:
        self._abort = abort
        self._gate: Gate | None = None
        self._gated_route: str | None = None
        self._default_plans: dict[Case, Plan] = {}

    def gate(self, route: ResolvedRoute) -> Gate | None:
        """Return the route's gate, or None without --clean-window.

        The previous route's gate is closed. Its waiting time counts towards the new gate's timeout.
        """
        if not route.settings.clean_window:
            return None
        if self._gated_route != route.name:
            waited_s = self._gate.waited_s if self._gate else 0.0
            self.close()
            try:
                self._gate = Gate.start(route.settings, loads_server=route.spec.backend.is_external)
            except HarnessError as error:
                self._abort(error)
            self._gate.waited_s, self._gated_route = waited_s, route.name
        return self._gate

    async def fit(self, case: Case, item: pytest.Item) -> None:
        """Size the engine for the largest cell in a sweep test, and normally in other tests."""
        if not isinstance(case, TextCase) or case.plan.model is None:
            return
        default = self._default_plans.setdefault(case, case.plan)
        is_sized = case.plan is not default
        if is_sized == bool(cell_of(item)):
            return
        siblings = (each for each in item.session.items if case_of(each) == case_of(item))
        await case.unload()
        case.plan = (
            default if is_sized else plan_for(default, [*filter(None, map(cell_of, siblings))])
        )

    @contextmanager
    def gated(self, item: pytest.Item, notes: Mapping[pytest.Item, Notes]) -> Iterator[None]:
        """Make the test run inside the gate, if the test uses `edge_window`."""
        with pytest.MonkeyPatch.context() as patch:
            if isinstance(item, pytest.Function) and uses(item, "edge_window"):
                patch.setattr(item, "runtest", GatedTest(item, notes[item]))
            yield

    def close(self) -> None:
        if self._gate:
            self._gate.close()
        self._gate = self._gated_route = None
