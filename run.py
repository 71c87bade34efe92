#!/usr/bin/env python3
"""Set up .venv if it is missing or out of date, then run pytest in this checkout.

python run.py -m m0     the acceptance run
python run.py tests     the harness's own tests
"""

import hashlib
import os
import platform
import signal
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
STAMP = VENV / "edge-harness.stamp"
LOG = VENV / "pip.log"
PROGRESS_S = 30
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
# The extras and the Python versions that have wheels on each platform.
PLATFORMS = {
    "Linux x86_64": ("export,speech,vision,ssh,dev", PYTHONS),
    "Linux arm64": ("export,speech,vision,ssh,dev", PYTHONS),
    "Darwin arm64": ("export,speech,vision,ssh,dev", PYTHONS),
    "Windows x86_64": ("export,speech,vision,ssh,dev", PYTHONS),
    # No PyTorch, and no PyYAML for Python 3.11.
    "Windows arm64": ("genai,vision,ssh,dev", PYTHONS[1:]),
}
WITHOUT_PYTORCH = """\
run.py: PyTorch has no wheel for {}, so it is not installed. Nothing can be exported, and parity
with the source model and the probe of an NPU or GPU are unverified. Give an exported model as
--edge-model, or set EDGE_HARNESS_PYTHON_EXPORT and EDGE_HARNESS_PYTHON_REFERENCE to a Python that
has the export extra. On Windows on Arm, an x86-64 Python can install that extra."""


def this_platform() -> str:
    # On Windows, platform.machine() gives the host's processor even for an emulated Python.
    is_windows = platform.system() == "Windows"
    machine = sysconfig.get_platform().split("-")[-1] if is_windows else platform.machine()
    processor = {"amd64": "x86_64", "aarch64": "arm64"}.get(machine, machine)
    return f"{platform.system()} {processor}"


def choose_extras() -> str:
    """Return the extras to install here, and say what is missing. Exit if there are no wheels."""
    python, here = "{}.{}".format(*sys.version_info), this_platform()
    if here not in PLATFORMS:
        sys.exit(
            f"run.py: the runtimes have no wheels for {here}, only for {', '.join(PLATFORMS)}. "
            'Run "pip install ." instead, and name your own interpreters (see docs/routes.md).'
        )
    extras, pythons = PLATFORMS[here]
    if python not in pythons:
        sys.exit(f"run.py: this is Python {python}; use Python {pythons[0]} to {pythons[-1]}.")
    if "export" not in extras:
        print(WITHOUT_PYTORCH.format(here), file=sys.stderr, flush=True)
    return extras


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


def set_up(extras: str) -> None:
    print("Setting up .venv; the first time takes a few minutes.", file=sys.stderr, flush=True)
    STAMP.unlink(missing_ok=True)
    has_pip = succeeds(PYTHON, "-m", "pip", "--version", quiet=True)
    if not has_pip and not succeeds(sys.executable, "-m", "venv", "--clear", VENV):
        sys.exit(
            "run.py: could not make .venv. Check that this folder is writable; "
            "on Debian and Ubuntu, install the python3-venv package."
        )
    install = ("install", "--quiet", "--log", LOG, "-c", "constraints.txt", "-e", f".[{extras}]")
    LOG.unlink(missing_ok=True)
    with ThreadPoolExecutor() as pool:
        pip, started = pool.submit(succeeds, PYTHON, "-m", "pip", *install), time.monotonic()
        while wait([pip], PROGRESS_S).not_done:
            seconds = time.monotonic() - started
            print(f"  Installing, {seconds:.0f} s. The details are in {LOG}", file=sys.stderr)
    if not pip.result():
        sys.exit("run.py: pip failed, as shown above. Fix the cause and run this again to resume.")
    STAMP.write_text(fingerprint())


def main() -> int:
    extras = choose_extras()
    if not (PYTHON.exists() and STAMP.exists() and STAMP.read_text() == fingerprint()):
        set_up(extras)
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
