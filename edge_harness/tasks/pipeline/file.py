"""Read a pipeline's TOML file. docs/pipelines.md describes its keys."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...config import values
from ...config.profile import ROUTE_KEYS, Parsers, parse_table, read_toml
from ...config.settings import OPTIONS, dashed, parse_value
from ...errors import BadInput

PLACEHOLDER = "{input}"
_MAX_STAGES = 16
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,31}")


def _template(value: object) -> str:
    if PLACEHOLDER not in (text := values.text(value)):
        raise ValueError(f"a text with {PLACEHOLDER} where the stage's input goes")
    return text


STAGE_SETTINGS = {
    *(it for it in OPTIONS if OPTIONS[it].group in ("model", "worker", "generation", "sampling")),
    *("reference", "data", "min_placement", "min_accuracy", "recogniser", "metrics_url"),
} - {"pipeline", "memory_limit"}
_KEYS: Parsers = {
    "prompt": _template,
    "system": values.text,
    "chat": values.switch,
    **{name: parse for name, parse in ROUTE_KEYS.items() if name != "base"},
    **{name: OPTIONS[name].parse for name in OPTIONS if name in STAGE_SETTINGS},
}


@dataclass(frozen=True)
class StageTable:
    """One [[stages]] table, with its values parsed."""

    name: str
    keys: Mapping[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.keys.items() if name in STAGE_SETTINGS}

    @property
    def route_keys(self) -> dict[str, Any]:
        return {name: value for name, value in self.keys.items() if name in ROUTE_KEYS}


def read_stages(path: Path) -> list[StageTable]:
    document = read_toml(path, "pipeline")
    tables = document.pop("stages", None)
    if not (isinstance(tables, list) and tables and all(isinstance(it, dict) for it in tables)):
        raise BadInput(f"{path} has no stages. Start each stage with the line [[stages]].")
    for key in document:
        raise BadInput(
            f'{path}: "{key}" is outside the stages. Move it below a line [[stages]], or give it '
            "as an option to set it for all stages."
        )
    if len(tables) > _MAX_STAGES:
        raise BadInput(f"{path} has {len(tables):,} stages. The limit is {_MAX_STAGES}.")
    stages = [_read_stage(path, number, table) for number, table in enumerate(tables, 1)]
    names = [dashed(stage.name) for stage in stages]
    for name in (it for it in names if names.count(it) > 1):
        raise BadInput(f'{path} has two stages named "{name}". Give each stage its own name.')
    return stages


def with_changes(
    stages: list[StageTable], changes: Mapping[str, object], option: str
) -> list[StageTable]:
    """Apply the STAGE.SETTING=VALUE items of one side of `ab`."""
    by_name = {dashed(stage.name): stage for stage in stages}
    for key, value in changes.items():
        name, _, setting = key.partition(".")
        where, setting = f"{option} {dashed(key):.80}", setting.replace("-", "_")
        if not (stage := by_name.get(dashed(name))):
            raise BadInput(f"{where}: there is no such stage. {values.suggest(name, by_name)}")
        if setting not in _KEYS:
            hint = values.suggest(dashed(setting), map(dashed, _KEYS))
            raise BadInput(f"{where}: a stage has no such setting. {hint}")
        keys = {**stage.keys, setting: parse_value(_KEYS[setting], value, where)}
        if setting == "url" and f"{name}.route" not in changes:  # An address selects the server.
            keys.pop("route", None)
        by_name[dashed(name)] = replace(stage, keys=keys)
    return list(by_name.values())


def _read_stage(path: Path, number: int, table: dict[str, Any]) -> StageTable:
    name = table.pop("name", None)
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise BadInput(
            f'{path}: stage {number} needs a name such as name = "listen": up to 32 letters, '
            "digits and dashes, starting with a letter."
        )
    for key in table:
        if (setting := key.replace("-", "_")) in OPTIONS and setting not in STAGE_SETTINGS:
            raise BadInput(
                f'{path}: "{key}" in stage "{name}" applies to the whole run. '
                "Give it as an option, or in the host profile."
            )
    keys = parse_table(table, _KEYS, path, f' in stage "{name}"')
    if not keys.keys() & {"model", "url"}:
        raise BadInput(f'{path}: stage "{name}" needs a model, or the url of a server.')
    return StageTable(name, keys)
