"""A mistake in one place costs no result and no secret in another."""

import sys
from pathlib import Path

import pytest

from ..support.commands import harness, harness_process, python
from ..support.histories import sweeps, write


def test_bad_input_for_a_later_route_keeps_the_earlier_verdict(tiny_model):
    Path("edge-harness.toml").write_text("[routes.bad]\nbase = 'ort-cpu'\nreference = 'a/b/c'")
    routes = ("--route", "ort-cpu,bad")
    ran = harness_process("accept", "--model", tiny_model, "--only", "startup", *routes)

    assert (ran.status, ran.json["verdicts"]) == (2, {"ort-cpu": "INCOMPLETE", "bad": "FAIL"})


def test_json_never_overwrites_the_history():
    before = Path(write(sweeps(1), "h.json")).read_text()
    ran = python("-m", "edge_harness", "compare", "--history", "h.json", "--json", "h.json")
    assert (ran.status, Path("h.json").read_text()) == (2, before)


@pytest.mark.skipif(sys.platform == "win32", reason="The interpreter is a shell script.")
def test_a_key_that_an_interpreter_prints_is_not_shown():
    Path("python").write_text("#!/bin/sh\necho rejected $VENDOR_API_KEY")
    Path("python").chmod(0o755)
    table = "[routes.ort-cpu]\npython = './python'\nenv = { VENDOR_API_KEY = 'sk-12345678' }"
    Path("edge-harness.toml").write_text(table)

    ran = harness("plan", "--route", "ort-cpu")
    assert "rejected [hidden]" in ran.stdout
    assert "sk-12345678" not in ran.stdout + ran.stderr
