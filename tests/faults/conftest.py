"""Checks that apply to every cell of the fault matrix."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from edge_harness.planning.ledger import LEDGER

from ..support.commands import eventually, is_alive, read_history


def buffers():
    folders = (Path("/dev/shm"), Path(tempfile.gettempdir()))
    return {path for folder in folders for path in folder.glob("edge-harness-*.buffer")}


def unused(files):
    """Return the files that no process maps. The others belong to a test that runs in parallel."""
    for maps in Path("/proc").glob("[0-9]*/maps") if files else ():
        with suppress(OSError):
            text = maps.read_text(errors="replace")
            files = {path for path in files if str(path) not in text}
    return files


def working_in(folder):
    """Return the processes that run in `folder`. Orphaned workers are found this way too."""
    others = (it for it in psutil.process_iter(["cwd"]) if it.pid != os.getpid())
    return [it for it in others if it.info["cwd"] == str(folder) and is_alive(it)]


@pytest.fixture(autouse=True)
def nothing_is_left_behind(isolated, tiny_model, tmp_path):
    before = buffers()
    yield
    assert eventually(lambda: not working_in(tmp_path), within_s=60), working_in(tmp_path)
    assert not LEDGER.reservations
    new = buffers() - before
    assert eventually(lambda: not unused(new & buffers()), within_s=60)
    if Path("edge-history.jsonl").exists():
        assert all(record["schema"] == 1 for record in read_history())
