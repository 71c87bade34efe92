"""Install the fakes of vendor/ in the folders where each vendor's installer puts its software."""

import json
import os
import shutil
import sys
from pathlib import Path

from .models import edit_json

VENDOR = Path(__file__).parent / "vendor"
XCLBIN = "voe-4.0-win_amd64/xclbins/phoenix/4x4.xclbin"
_EXAMINE = """XRT
  Version              : 2.20.0
  amdxdna              : {driver}, e7233301f8e4d8d1b1678f3dc3492c826290e314
  NPU Firmware Version : 255.0.1.5

Device(s) Present
|BDF             |Name                |Architecture  |Topology  |
|----------------|--------------------|--------------|----------|
"""


def write_python(path, first=":"):
    """Write an interpreter that has the fake packages. It runs the shell command `first`."""
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\n{first}\nPYTHONPATH="{VENDOR}" exec "{sys.executable}" "$@"\n')
    path.chmod(0o755)
    return path


def describe_machine(monkeypatch, build, npu="NPU Strix", driver="2.20.0_20250617", **machine):
    """Tell the fakes which machine to be. See vendor/onnxruntime.py for the keys."""
    path = Path("fake-vendor.json").absolute()
    path.write_text(json.dumps({"build": build, "npu": npu, **machine}))
    row = f"|[0000:c5:00.1]  |{npu:20}|aie2p         |6x8       |\n" if npu else ""
    Path("examine.txt").write_text(_EXAMINE.format(driver=driver) + row)
    monkeypatch.setenv("FAKE_VENDOR", str(path))
    monkeypatch.setenv("PATH", f"{VENDOR}{os.pathsep}{os.environ['PATH']}")


def install_ryzen_ai(monkeypatch, **machine):
    """Install Ryzen AI Software as AMD's guide for Linux does, and return its folder."""
    describe_machine(monkeypatch, "ryzen-ai", **machine)
    root = write_python("ryzen_ai/venv/bin/python").parents[1]
    for name in ("deployment/lib/libonnxruntime_providers_ryzenai.so", XCLBIN):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    monkeypatch.setenv("RYZEN_AI_INSTALLATION_PATH", str(root))
    monkeypatch.delenv("RYZENAI_EP_PATH", raising=False)
    return root


def prepared_folder(export, provider="RyzenAI", **options):
    """Copy an export, and name a vendor's provider in its genai_config.json."""
    folder = shutil.copytree(export, Path("prepared").absolute(), dirs_exist_ok=True)

    def name_provider(config):
        config["model"]["decoder"]["session_options"]["provider_options"] = [{provider: options}]

    edit_json(folder / "genai_config.json", name_provider)
    return folder
