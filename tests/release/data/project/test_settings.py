"""Writes down what `edge_settings` holds for each name in names.txt."""

import json
from pathlib import Path

import pytest


@pytest.mark.startup
def test_settings(edge_settings):
    names = Path("names.txt").read_text().split()
    seen = {name: getattr(edge_settings, name.replace("-", "_")) for name in names}
    Path("seen.json").write_text(json.dumps(seen, default=lambda path: path.name))
