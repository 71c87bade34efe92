"""The cache folder, which stores exports and route environments between runs."""

import os
from pathlib import Path

import platformdirs

CACHE_VARIABLE = "EDGE_HARNESS_CACHE"


def cache_folder() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(os.path.expanduser(chosen)).absolute()
    return platformdirs.user_cache_path("edge-harness", appauthor=False)
