"""Run `edge-harness diagnose`, on a provider with planted faults if a test asks for that."""

import json
from pathlib import Path

from .commands import harness

FAULTY_PROVIDER = Path(__file__).with_name("faulty_provider.py")


def faulty_provider(*faults):
    """Return the variables that give `ort-cpu` these faults. Each is (NODE, ..., KIND)."""
    worker = {"EDGE_HARNESS_WORKER_ORT_CPU": str(FAULTY_PROVIDER)}
    return {**worker, "EDGE_HARNESS_NODES": json.dumps(faults)}


def plant(monkeypatch, *faults):
    for name, value in faulty_provider(*faults).items():
        monkeypatch.setenv(name, value)


def diagnose(graph, *options, route="ort-cpu"):
    return harness("diagnose", graph, "--route", route, "--threads", 1, *options)


def named(ran):
    return [fault["node"] for fault in ran.json["faults"]]
