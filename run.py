#!/usr/bin/env python3
"""Set up .venv if it is missing or out of date, then run pytest in this checkout.

python run.py -m m0     the acceptance run
python run.py tests     the harness's own tests
"""

import hashlib
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
STAMP = VENV / "edge-harness.stamp"
MINIMUM_PYTHON = (3, 11)


def fingerprint() -> str:
    """Return a hash of the environment's inputs. The path is included: a moved venv is broken."""
    digest = hashlib.sha256(os.fsencode(ROOT))
    for name in ("constraints.txt", "pyproject.toml"):
        digest.update((ROOT / name).read_bytes())
    return digest.hexdigest()


def succeeds(*command: object, quiet: bool = False) -> bool:
    output = subprocess.DEVNULL if quiet else sys.stderr
    try:
        return subprocess.call(list(map(str, command)), cwd=ROOT, stdout=output, stderr=output) == 0
    except OSError:
        return False


def set_up() -> None:
    print("Setting up .venv; the first time takes a few minutes.", file=sys.stderr, flush=True)
    STAMP.unlink(missing_ok=True)
    has_pip = succeeds(PYTHON, "-m", "pip", "--version", quiet=True)
    if not has_pip and not succeeds(sys.executable, "-m", "venv", "--clear", VENV):
        sys.exit(
            "run.py: could not make .venv. Check that this folder is writable; "
            "on Debian and Ubuntu, install the python3-venv package."
        )
    if not succeeds(PYTHON, "-m", "pip", "install", "-c", "constraints.txt", "-e", ".[export,dev]"):
        sys.exit("run.py: pip failed, as shown above. Fix the cause and run this again to resume.")
    STAMP.write_text(fingerprint())


def main() -> int:
    if sys.version_info < MINIMUM_PYTHON:
        sys.exit(f"run.py: this is Python {sys.version.split()[0]}; use Python 3.11 or later.")
    if not (PYTHON.exists() and STAMP.exists() and STAMP.read_text() == fingerprint()):
        set_up()
    os.chdir(ROOT)
    command = [str(PYTHON), "-m", "pytest", *sys.argv[1:]]
    if os.name != "nt":
        os.execv(PYTHON, command)
    # Windows has no real exec. Ctrl-C reaches pytest too, so wait for pytest to finish the report.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
