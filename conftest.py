from pathlib import Path

import pytest

# The entry point has the same name, so an installed plugin is not loaded twice.
pytest_plugins = ["edge_harness.plugin"]

ROOT = Path(__file__).parent


def pytest_ignore_collect(collection_path, config):
    """Collect only acceptance/ when `pytest` is given no test path.

    pytest.ini does the same, but pytest does not find that file when an option's value is a path
    outside the checkout, as the value of --edge-model often is.
    """
    is_bare = config.args_source is not pytest.Config.ArgsSource.ARGS
    if is_bare and config.invocation_params.dir == collection_path.parent == ROOT:
        return collection_path.name != "acceptance" or None
    return None
