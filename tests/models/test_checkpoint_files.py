"""Which changes make an export stale, and the UTF-8 copy that runtimes read."""

import json

import pytest

from edge_harness.models.exports import CachedExport
from edge_harness.models.files import Folder
from edge_harness.models.utf8_copy import in_utf8

from ..support.models import write_checkpoint


@pytest.fixture
def sharded(tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    (folder / "shards").mkdir()
    (folder / "model.safetensors").rename(folder / "shards/1.safetensors")
    index = {"weight_map": {"lm_head.weight": "shards/1.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


@pytest.mark.parametrize(
    ("file", "is_stale"),
    [("shards/1.safetensors", True), ("chat_template.jinja", True), ("README.md", False)],
)
def test_a_changed_file_makes_the_export_stale(sharded, file, is_stale):
    before = CachedExport.of(Folder(sharded), "float32", "cpu")
    with (sharded / file).open("ab") as changed:
        changed.write(b" ")
    assert (CachedExport.of(Folder(sharded), "float32", "cpu") != before) == is_stale


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_runtimes_get_utf8_and_the_folder_stays_unchanged(sharded, encoding):
    assert in_utf8(sharded) == sharded
    texts = {path.name: path.read_text("utf-8") for path in sharded.glob("*.json")}
    for name, text in texts.items():
        (sharded / name).write_text(text, encoding)
    identity = Folder(sharded).identity()

    copy = in_utf8(sharded)

    assert {name: (copy / name).read_text("utf-8") for name in texts} == texts
    assert (copy / "shards/1.safetensors").read_bytes() == (
        sharded / "shards/1.safetensors"
    ).read_bytes()
    assert (Folder(sharded).identity(), in_utf8(sharded)) == (identity, copy)
    (sharded / "config.json").write_text("{}", encoding)
    assert (in_utf8(sharded) / "config.json").read_bytes() == b"{}"
