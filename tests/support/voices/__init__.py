"""What tests need to run the tiny voice without building the phonemiser's environment."""

import os
import sys
from pathlib import Path

import pytest

from ..commands import ROOT
from ..speech_models import write_voice

FOLDER = Path(__file__).parent


@pytest.fixture
def voice(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_HARNESS_PYTHON_PHONEMISER", sys.executable)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (ROOT, FOLDER))))
    return write_voice(tmp_path / "voices")


@pytest.fixture
def break_voice(monkeypatch):
    def use(fault):
        monkeypatch.setenv("EDGE_HARNESS_WORKER_ORT_CPU", str(FOLDER / "faulty_voice.py"))
        monkeypatch.setenv("EDGE_HARNESS_FAULTS", fault)

    return use
