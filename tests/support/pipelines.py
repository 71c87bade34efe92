"""Pipelines of the tiny models."""

import json
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from edge_harness.routes.resolve import resolve_named
from edge_harness.routes.table import load_config
from edge_harness.tasks.pipeline.route import with_pipeline
from edge_harness.tasks.task import case_on

from .voices import FOLDER

FILE = "chain.toml"


def write_pipeline(**stages):
    """Write a pipeline. Each keyword is a stage's name, with its settings or just its model."""
    lines = []
    for name, own in stages.items():
        keys = {"name": name, **(own if isinstance(own, dict) else {"model": own})}
        lines += [
            "[[stages]]",
            *(f"{key} = {json.dumps(it, default=str)}" for key, it in keys.items()),
        ]
    Path(FILE).write_text("\n".join(lines))
    return FILE


@pytest.fixture
def talker(tiny_model, tiny_checkpoint, voice, monkeypatch):
    """Return a function that writes the chain of the tiny language model and the tiny voice.

    Its keywords are the faults of each stage's worker, and more settings for `think`.
    """

    def write(think=None, speak=None, **settings):
        Path("edge-harness.toml").write_text(
            "threads = 1\nmax-samples = 2\n"
            "routes.writer.base = 'ort-cpu'\nroutes.speaker.base = 'ort-cpu'"
        )
        stages = {
            "think": {"model": tiny_model, "route": "writer", "reference": tiny_checkpoint},
            "speak": {"model": voice, "route": "speaker"},
        }
        stages["think"] |= {key.replace("_", "-"): it for key, it in settings.items()}
        scripts = {
            "think": FOLDER.with_name("faulty_worker.py"),
            "speak": FOLDER / "faulty_voice.py",
        }
        for name, faults in {"think": think, "speak": speak}.items():
            if faults:
                stages[name]["env.EDGE_HARNESS_FAULTS"] = faults
                variable = f"EDGE_HARNESS_WORKER_{stages[name]['route'].upper()}"
                monkeypatch.setenv(variable, str(scripts[name]))
        return write_pipeline(**stages)

    return write


@asynccontextmanager
async def open_pipeline(file, **settings):
    case = case_on(
        resolve_named(with_pipeline(load_config({"pipeline": file, **settings})), "pipeline")
    )
    try:
        yield await case.model()
    finally:
        await case.close()
