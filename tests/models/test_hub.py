import os

import pytest

from edge_harness.config.settings import DEFAULT_MODEL
from edge_harness.models.model import open_files

from ..support.commands import harness_process


def planned(model=DEFAULT_MODEL, *options):
    return harness_process("plan", "--route", "ort-cpu", "--model", model, *options)


@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="needs the hub")
def test_a_hub_model_is_planned_without_its_weights(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    plan = planned(DEFAULT_MODEL, "--digest-weights").json
    assert plan["budget"]["kv_bytes_per_token"] == 2 * 23_040
    assert len(plan["weights_sha256"]["model.safetensors"]) == 64
    assert not list(tmp_path.rglob("*.safetensors"))


def test_offline_a_cached_model_is_planned_and_any_other_is_refused(monkeypatch):
    open_files(DEFAULT_MODEL).fetch()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    assert planned().json["admitted"]
    refused = planned("nobody/never-cached")
    assert (refused.status, refused.json["refusals"][0]["code"]) == (2, "config_unreadable")
    assert "neither a folder nor a hub id" in planned("./no/such/folder").stderr
