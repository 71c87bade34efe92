"""The export cache, with the real exporter."""

import subprocess
import sys

import pytest

from edge_harness import Refused, open_engine
from edge_harness.models.exports import CachedExport
from edge_harness.models.files import Folder
from tests.support.commands import eventually, harness
from tests.support.models import write_checkpoint


def test_a_killed_export_is_redone_once_by_two_runs_at_a_time(tiny_checkpoint):
    options = ["--route", "ort-cpu", "--model", str(tiny_checkpoint), "--dtype", "int4"]
    command = [sys.executable, "-m", "edge_harness", "run", *options, "--prompt", "Hello"]
    cached = CachedExport.of(Folder(tiny_checkpoint), "int4", "cpu")
    with subprocess.Popen(command) as killed:
        assert eventually(cached.staging.exists, within_s=60)
        killed.kill()
    (cached.staging / "half-written").touch()
    assert not cached.is_complete()

    runs = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in "ab"]
    texts, logs = zip(*(run.communicate(timeout=300) for run in runs), strict=True)

    assert [run.returncode for run in runs] == [0, 0]
    assert texts[0] == texts[1]
    assert texts[0].strip()
    assert sum(b"Exporting" in log for log in logs) == 1
    assert cached.is_complete()
    assert not list(cached.folder.parent.rglob("half-written"))
    assert harness("plan", "--route", "ort-cpu", "--model", cached.folder).json["dtype"] == "int4"
    (cached.folder / "model.onnx.data").write_bytes(b"cut short")
    assert not cached.is_complete()


def test_a_changed_checkpoint_gets_another_export(tmp_path):
    first = CachedExport.of(Folder(write_checkpoint(tmp_path / "model")), "float32", "cpu")
    changed = Folder(write_checkpoint(tmp_path / "model", rope_theta=1.0))
    assert CachedExport.of(changed, "float32", "cpu") != first


def test_an_unwritable_cache_names_the_variable(tiny_checkpoint, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    ran = harness("run", "--route", "ort-cpu", "--model", tiny_checkpoint, "--prompt", "Hello")
    assert ran.status == 2
    assert "EDGE_HARNESS_CACHE" in ran.json["error"]["message"]


async def test_a_failed_export_is_a_refusal_and_leaves_nothing(tmp_path):
    model = write_checkpoint(tmp_path / "model", hidden_act="unheard_of")
    with pytest.raises(Refused, match="could not be exported") as raised:
        async with open_engine(route="ort-cpu", model=model):
            pass
    assert raised.value.code == "no_exported_graph"
    assert not [path for path in (tmp_path / "cache" / "exports").iterdir() if path.is_dir()]
