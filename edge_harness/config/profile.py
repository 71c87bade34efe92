"""The host profile: a TOML file of settings, and of tables that adjust or define routes."""

import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import BadInput
from . import values
from .settings import OPTIONS, dashed, parse_value
from .textfile import read_text

DEFAULT_PROFILE = Path("edge-harness.toml")
_MAX_BYTES = 1 << 20

Parsers = Mapping[str, Callable[[object], Any]]

_SETTINGS: Parsers = {name: each.parse for name, each in OPTIONS.items() if name != "host_profile"}
_ROUTE_SETTINGS: Parsers = {name: each.parse for name, each in OPTIONS.items() if each.per_route}
ROUTE_KEYS: Parsers = {
    "base": values.text,
    "python": values.text,
    "program": values.text,
    "provider_options": values.pairs,
    "env": values.pairs,
    "runtime_reserve": values.size,
}
_PATHS = {"history", "inputs", "profile_dir", "graph", "hardware", "data", "pipeline"}
_PATHS_OR_NAMES = {
    "model",
    "tokenizer",
    "reference",
    "recogniser",
    "python",
    "program",
    "provider_dir",
}
_BACKSLASH_HINT = (
    "In double quotes a backslash starts an escape, so write a Windows path in single quotes: "
    r"'C:\Users\me\python.exe'."
)


@dataclass(frozen=True)
class RouteTable:
    keys: dict[str, Any]
    """The keys that define the route: its base, interpreter, provider options and so on."""
    settings: dict[str, Any]


@dataclass(frozen=True)
class Profile:
    path: Path | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    routes: dict[str, RouteTable] = field(default_factory=dict)


def load_profile(path: Path | None) -> Profile:
    """Read the profile at `path`. By default, read edge-harness.toml if that file exists."""
    if path is None and not DEFAULT_PROFILE.exists():
        return Profile()
    path = (path or DEFAULT_PROFILE).absolute()
    document = read_toml(path, "host profile")
    tables = document.pop("routes", {})
    if not isinstance(tables, dict) or not all(isinstance(each, dict) for each in tables.values()):
        raise BadInput(f'{path}: "routes" must hold [routes.NAME] tables. To select, use "route".')
    routes = {name: _route_table(path, name, table) for name, table in tables.items()}
    return Profile(path, parse_table(document, _SETTINGS, path, ""), routes)


def read_toml(path: Path, kind: str) -> dict[str, Any]:
    text = ""
    try:
        text = read_text(path, _MAX_BYTES)
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = _BACKSLASH_HINT if re.search(r'"[^"\n]*\\', text) else "Check the path and the file."
        raise BadInput(f"Cannot use the {kind} {path}: {error}. {hint}") from None


def _route_table(path: Path, name: str, table: dict[str, Any]) -> RouteTable:
    if name == "all" or not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII):
        raise BadInput(f"{path}: {name!r} is not a valid route name. Use letters, digits, dashes.")
    parsed = parse_table(table, {**ROUTE_KEYS, **_ROUTE_SETTINGS}, path, f" in [routes.{name}]")
    keys = {key: parsed.pop(key) for key in ROUTE_KEYS if key in parsed}
    return RouteTable(keys, parsed)


def parse_table(table: dict[str, Any], parsers: Parsers, path: Path, place: str) -> dict[str, Any]:
    names = {dashed(name): name for name in parsers}
    parsed = {}
    for key, value in table.items():
        where = f'{path}: "{key}"{place}'
        if key not in names:
            known = [*names, *([] if place else ["routes"])]
            raise BadInput(f"{where} is not a known key. {values.suggest(key, known)}")
        name = names[key]
        if name in _PATHS | _PATHS_OR_NAMES:
            locate = partial(_resolve_path, path, where, name in _PATHS)
            value = list(map(locate, value)) if isinstance(value, list) else locate(value)
        parsed[name] = parse_value(parsers[name], value, where)
    return parsed


def _resolve_path(profile: Path, where: str, always: bool, value: object) -> object:
    """Resolve a path relative to the profile's folder.

    Unless `always` is set, a value that names no existing file is kept: it may be a hub id.
    """
    if not isinstance(value, str):
        return value
    if re.search(r"[\x00-\x1f]", value):  # TOML reads the \t in "C:\tools" as a tab.
        raise BadInput(f"{where} contains a control character. {_BACKSLASH_HINT}")
    located = profile.parent / os.path.expanduser(value)
    return str(located) if value and (always or os.path.lexists(located)) else value
