"""The pytest plugin. No other part of the package imports pytest.

pytest loads the plugin in every run, even in unrelated projects. So the plugin imports the rest of
the harness, prints, writes files and starts processes only when a test uses an `edge_` fixture.
"""

# ruff: noqa: F401 - pytest finds the hooks and fixtures among this module's names
from .collection import pytest_collection_modifyitems, pytest_make_collect_report
from .fixtures import (
    edge_ab,
    edge_cell,
    edge_engine,
    edge_graph,
    edge_model,
    edge_plan,
    edge_record,
    edge_route,
    edge_settings,
    edge_trial,
    edge_window,
)
from .hooks import (
    pytest_addoption,
    pytest_configure,
    pytest_generate_tests,
    pytest_pycollect_makeitem,
    pytest_sessionstart,
)
