"""Decide which built-in tests a case has at all. pytest does not count the others."""

from dataclasses import replace

import pytest

from ...models.voices import is_voice
from ...routes.table import Config
from .items import case_of, is_built_in, name_of, uses


def is_wanted(item: pytest.Item, config: Config) -> bool:
    """Return False for `accuracy` without data, and for a test for another kind of model."""
    if not (key := case_of(item)):
        return True
    name, settings = name_of(item), replace(config.route_settings[key.route], model=key.model)
    if name == "accuracy":
        return bool(settings.data) or "accuracy" in settings.only
    if name not in ("prompts", "cancellation", "pipeline") or not is_built_in(item):
        return True
    is_for_pipelines = name == "pipeline" or "::TestPipeline::" in item.nodeid
    if name == "cancellation" and not (is_for_pipelines or config.has_pipeline):
        return is_voice(settings) == uses(item, "edge_model")
    return is_for_pipelines == config.has_pipeline
