"""Install the harness on a self-hosted runner, for the later steps of its job.

The workspace is wiped before each job, so the environment and the caches go in the runner's
tool cache. A cache folder that the host already configures is not changed.
"""

import os
import runpy
import subprocess
import sys
from pathlib import Path

HOME = Path(os.environ["RUNNER_TOOL_CACHE"], "edge-harness")
VENV = HOME / "venv-{}.{}".format(*sys.version_info)
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
CACHES = {"EDGE_HARNESS_CACHE": "cache", "HF_HOME": "huggingface", "PIP_CACHE_DIR": "pip"}


def append_to_github_file(variable: str, lines: list[str]) -> None:
    with Path(os.environ[variable]).open("a", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)


def main() -> None:
    caches = {name: os.environ.get(name) or str(HOME / folder) for name, folder in CACHES.items()}
    extras = runpy.run_path("run.py")["choose_extras"]().removesuffix(",dev")
    subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
    install = [PROGRAMS / "python", "-m", "pip", "install", "-c", "constraints.txt"]
    subprocess.run([*install, "-e", f".[{extras}]"], check=True, env={**os.environ, **caches})
    append_to_github_file("GITHUB_PATH", [str(PROGRAMS)])
    append_to_github_file("GITHUB_ENV", [f"{name}={folder}" for name, folder in caches.items()])


if __name__ == "__main__":
    main()
