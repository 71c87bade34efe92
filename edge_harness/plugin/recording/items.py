"""Read a collected test's case, name, kind, markers and parameters."""

from dataclasses import dataclass

import pytest

from ...bench.cells import Cell
from ...config.settings import CRITERIA
from ...results.record import Kind
from ...tasks.task import Case
from ..collection import suite_folder

# `memory` closes the engine, which frees memory for `parity`. The user's tests (None) run earlier.
_ORDER = ("startup", "prompts", "cancellation", "placement", None, "accuracy", "memory", "parity")
_UNRECORDED_MARKERS = {"asyncio", "parametrize", "usefixtures", "filterwarnings", "skipif"}


@dataclass(frozen=True)
class CaseKey:
    """The identity of a case: a route and a model, as the user gave them."""

    route: str
    model: str
    test_id: str
    """The route's name, followed by the model's if the route has several."""

    def __str__(self) -> str:
        return self.test_id


def case_of(item: pytest.Item) -> CaseKey | None:
    """Return the test's case, or None if the test does not use the harness."""
    key = _parameters(item).get("edge_route")
    return key if isinstance(key, CaseKey) else None


def markers_of(item: pytest.Item) -> list[str]:
    return sorted({marker.name for marker in item.iter_markers()} - _UNRECORDED_MARKERS)


def kind_of(item: pytest.Item) -> Kind:
    is_benchmark = item.get_closest_marker("edge_benchmark") or uses(item, "edge_window")
    return "benchmark" if is_benchmark or uses(item, "edge_ab") else "criterion"


def is_built_in(item: pytest.Item) -> bool:
    return item.path.parent in map(suite_folder, ("acceptance", "benchmarks"))


def uses(item: pytest.Item, fixture: str) -> bool:
    return fixture in getattr(item, "fixturenames", ())


def cell_of(item: pytest.Item) -> Cell | None:
    cell = _parameters(item).get("edge_cell")
    return cell if isinstance(cell, Cell) else None


def applies(item: pytest.Item, case: Case) -> bool:
    """Return whether the case can run the benchmark at all."""
    if cell_of(item):
        return "sweep" in case.task.benchmarks
    if is_built_in(item) and name_of(item) == "inference":
        return "inference" in case.task.benchmarks
    family = case.route.spec.backend.graph_family
    if uses(item, "timed_graph") and not case.route.settings.graph:
        return "graph" in case.task.benchmarks and case.has_graph_for(family)
    return family is not None or not uses(item, "edge_graph")


def name_of(item: pytest.Item) -> str:
    """Return the test's name in the history, which does not depend on the test's folder.

    A test is a built-in criterion only if it has the `m0` marker, the criterion's marker and the
    criterion's name. Other tests with the criterion's marker are additional, and cannot replace it.
    """
    assert isinstance(item, pytest.Function)
    name = item.originalname.removeprefix("test_")
    if name in CRITERIA and {"m0", name}.issubset(markers_of(item)):
        return name
    file = [item.path.stem.removeprefix("test_")] if kind_of(item) == "criterion" else []
    return ".".join([*file, *([item.cls.__name__] if item.cls else []), name])


def params_of(item: pytest.Item) -> dict[str, object]:
    own = {name: value for name, value in _parameters(item).items() if name != "edge_route"}
    if isinstance(cell := own.pop("edge_cell", None), Cell):
        own |= cell.params()
    return {name: _recordable(value, item) for name, value in own.items()}


def position_of(item: pytest.Item) -> int:
    """Return the sort key that orders the tests of a case."""
    if kind_of(item) == "benchmark":
        # Sweep cells run together to share an engine. The soak heats the device, so it is last.
        return len(_ORDER) + (bool(item.get_closest_marker("soak")) + 1 if cell_of(item) else 0)
    name = name_of(item)
    return _ORDER.index(name if name in CRITERIA else None)


def _parameters(item: pytest.Item) -> dict[str, object]:
    return dict(item.callspec.params) if hasattr(item, "callspec") else {}


def _recordable(value: object, item: pytest.Item) -> object:
    """Return a parameter's value in a form that is the same in every run."""
    if isinstance(value, str | int | float | None):
        return value
    assert isinstance(item, pytest.Function)
    # Memory addresses and set order change between runs, and would start a new series each time.
    differs = " at 0x" in repr(value) or isinstance(value, set | frozenset)
    key = case_of(item)  # The series must not depend on how many models the run has.
    return item.callspec.id.replace(key.test_id, key.route, 1) if key and differs else repr(value)
