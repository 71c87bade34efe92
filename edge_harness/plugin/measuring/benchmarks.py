"""What a session's benchmarks share: a route's gate, and an engine that fits every cell."""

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
        self._usual_plans: dict[Case, Plan] = {}

    def gate(self, route: ResolvedRoute) -> Gate | None:
        """It lives until the next route's is asked for, which takes over the time left to wait."""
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
        """Plan for the case's largest cell if the test is a cell, and as usual if it is not."""
        if not isinstance(case, TextCase) or case.plan.model is None:
            return
        usual = self._usual_plans.setdefault(case, case.plan)
        is_sized = case.plan is not usual
        if is_sized == bool(cell_of(item)):
            return
        siblings = (each for each in item.session.items if case_of(each) == case_of(item))
        await case.unload()
        case.plan = usual if is_sized else plan_for(usual, [*filter(None, map(cell_of, siblings))])

    @contextmanager
    def gated(self, item: pytest.Item, notes: Mapping[pytest.Item, Notes]) -> Iterator[None]:
        with pytest.MonkeyPatch.context() as patch:
            if isinstance(item, pytest.Function) and uses(item, "edge_window"):
                patch.setattr(item, "runtest", GatedTest(item, notes[item]))
            yield

    def close(self) -> None:
        if self._gate:
            self._gate.close()
        self._gate = self._gated_route = None
