"""Read the NPU's driver version and command counts from AMD's `xrt-smi`."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

_USUAL_FOLDERS = (r"C:\Windows\System32\AMD", "/opt/xilinx/xrt/bin")


def driver_version() -> str | None:
    line = r"^\s*(?:NPU Driver Version|amdxdna(?: Version)?)\s*:\s*([^\s,]+)"
    found = re.search(line, _examine(), re.MULTILINE)
    return found[1] if found else None


def device_name() -> str | None:
    """Return the NPU's name, such as "NPU Strix", from the table of devices."""
    found = re.search(r"^\s*\|\[[0-9a-fA-F:.]+\]\s*\|([^|]+)\|", _examine(), re.MULTILINE)
    return found[1].strip() if found else None


def submissions(pid: int) -> int | None:
    """Return the number of commands that process `pid` has sent to the NPU, or None if unknown."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "partitions.json")
        _examine("--report", "aie-partitions", "--format", "JSON", "--output", str(report))
        try:
            # xrt-smi writes an empty list as "", and every number as a string.
            return sum(
                int(context["command_submissions"])
                for device in json.loads(report.read_bytes())["devices"]
                for partition in device["aie_partitions"].get("partitions", "")
                for context in partition["hw_contexts"]
                if int(context["pid"]) == pid
            )
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None


def output_of(*command: str) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")


def _examine(*arguments: str) -> str:
    tool = shutil.which("xrt-smi", path=os.pathsep.join([*os.get_exec_path(), *_USUAL_FOLDERS]))
    return output_of(tool, "examine", *arguments) if tool else ""
