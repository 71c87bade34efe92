"""`edge-harness setup`, where it fails or has nothing to do. integration/ builds real ones."""

import json
import platform
import sys
from pathlib import Path

import pytest

from edge_harness.machine import windows
from edge_harness.routes import setup as environments
from edge_harness.routes.interpreters.locate import usual_interpreters
from edge_harness.routes.registry import installed_routes

from ..support.commands import harness


@pytest.fixture
def builds(monkeypatch):
    made = []
    monkeypatch.setattr(environments, "_build", lambda spec, _: made.append(spec) or sys.executable)
    return made


def test_it_builds_once_and_says_what_it_cannot_install(builds):
    first, again = harness("setup", "ort-webgpu"), harness("setup", "ort-webgpu")
    assert (first.status, first.json, len(builds)) == (0, again.json, 1)
    assert "Setup cannot install a GPU driver" in first.stderr
    assert "The route is set up, but needs a GPU driver" in first.json["reason"]

    note = Path("cache/envs/ort-webgpu.json")
    note.write_text(json.dumps({"python": sys.executable, "requirements": ["older==1"]}))
    harness("setup", "ort-webgpu")
    assert len(builds) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="its stand-in is a shell script")
def test_a_failed_build_gives_the_cause_without_secrets_and_is_not_used():
    Path("python").write_text("#!/bin/sh\necho 'No route to https://me:hunter2@index/'; exit 1\n")
    Path("python").chmod(0o755)
    ran = harness("setup", "ort-qnn", "--python", "./python")

    assert (ran.status, ran.json["error"]["code"]) == (2, "route_unavailable")
    assert "No route to https://[hidden]@index" in ran.json["error"]["message"]
    assert environments.built_interpreter(installed_routes()["ort-qnn"]) is None


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["ort-qn"], 'Did you mean "ort-qnn"'),
        (["ort-qnn", "--python", "absent"], "no Python to build from"),
        (["ort-dml"], "needs Windows"),
    ],
)
def test_what_cannot_be_built_is_refused(monkeypatch, tmp_path, arguments, said):
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "release", lambda: "6.1")
    monkeypatch.setattr(windows, "BINFMT_MISC", tmp_path)
    ran = harness("setup", *arguments)
    assert (ran.status, said in ran.json["error"]["message"]) == (2, True)


def test_the_vendors_newest_interpreter_is_tried_first(monkeypatch, tmp_path):
    monkeypatch.setattr(windows, "user_folder", lambda _: tmp_path)
    pythons = [tmp_path / f"miniforge3/envs/ryzen-ai-{it}/python.exe" for it in ("1.10.0", "1.9.1")]
    for python in pythons:
        python.parent.mkdir(parents=True)
        python.touch()
    assert usual_interpreters(installed_routes()["ort-vitisai"])[:2] == list(map(str, pythons))
