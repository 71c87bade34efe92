"""Load the backends and tasks that installed packages register."""

import logging
from importlib import metadata
from typing import Any

log = logging.getLogger(__name__)


def instantiate_all(group: str) -> list[Any]:
    """Return an instance of each class in the entry-point group, lowest `priority` first.

    A package that fails to load is skipped with a warning, so that it cannot break the others.
    """
    found = []
    for entry in sorted(metadata.entry_points(group=group), key=lambda entry: entry.name):
        try:
            instance = entry.load()()
            found.append((instance.priority, instance))
        except Exception as error:
            log.warning("Cannot load %s (%r). Fix or uninstall its package.", entry.value, error)
    return [instance for _, instance in sorted(found, key=lambda pair: pair[0])]
