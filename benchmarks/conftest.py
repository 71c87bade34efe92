"""Collect only the benchmarks that were asked for."""

from edge_harness.config.settings import BENCHMARKS
from edge_harness.plugin.hooks import current_run


def pytest_ignore_collect(collection_path, config):
    """Ignore a benchmark file unless it is selected, so that the file is not even imported.

    A comparison with a peer can need packages and helpers that an installed harness lacks.
    """
    if not collection_path.match("test_*.py"):
        return None
    name, asked = collection_path.stem.removeprefix("test_"), config.getoption("markexpr")
    if name not in BENCHMARKS:
        return "peers" not in asked or None
    chosen = current_run(config).config.settings.benchmarks
    return not (name in chosen or name in asked or name in config.getoption("keyword")) or None
