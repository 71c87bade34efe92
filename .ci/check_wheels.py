"""Check that `setup` and run.py find wheels on every platform and Python that they list.

uv reads only the wheels' metadata. A package that is not on the package index is unchecked.
"""

import os
import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

from edge_harness.routes.registry import installed_routes
from edge_harness.routes.route import PHONEMISER, Route
from edge_harness.routes.setup import pinned_requirements

ROOT = Path(__file__).resolve().parents[1]
# The oldest systems on which every route has wheels: Ubuntu 22.04 and macOS 14.
TARGETS = {
    "Linux x86_64": "x86_64-manylinux_2_35",
    "Linux arm64": "aarch64-manylinux_2_35",
    "Darwin arm64": "aarch64-apple-darwin",
    "Windows x86_64": "x86_64-pc-windows-msvc",
    "Windows arm64": "aarch64-pc-windows-msvc",
}
UV = (sys.executable, "-m", "uv", "pip", "compile", "-q", "--no-python-downloads")


@dataclass(frozen=True)
class Install:
    name: str
    targets: list[tuple[str, str]]
    """Each pair of a platform and a Python version, the oldest Python first."""
    requirements: tuple[str, ...]
    options: tuple[str, ...] = ()


def compile_with_uv(requirements: str, *options: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [*UV, "-", "--only-binary=:all:", *options],
        input=requirements,
        capture_output=True,
        text=True,
        cwd=ROOT,
        env={**os.environ, "MACOSX_DEPLOYMENT_TARGET": "14.0"},
    )


def failures_of(install: Install, cache: str) -> list[str]:
    """Return uv's error for each target on which the requirements do not resolve to wheels."""
    wanted, in_cache = "\n".join(install.requirements), f"--cache-dir={cache}"
    # One resolution for all targets is much faster than one for each. Its versions are then
    # looked up for each target in the cached index pages. Only if that fails does uv resolve again.
    oldest = f"--python-version={install.targets[0][1]}"
    shared = compile_with_uv(wanted, in_cache, "--universal", oldest, *install.options)
    failures = []
    for platform, python in install.targets:
        target = (in_cache, f"--python-platform={TARGETS[platform]}", f"--python-version={python}")
        done = shared
        if not done.returncode:
            done = compile_with_uv(shared.stdout, *target, "--offline", "--no-deps")
        if done.returncode:
            done = compile_with_uv(wanted, *target, *install.options)
        if done.returncode:
            failures.append(f"{platform}, Python {python}\n{done.stderr.strip()}")
    return failures


def launcher_installs() -> list[Install]:
    targets: dict[str, list[tuple[str, str]]] = {}
    for platform, (extras, pythons) in runpy.run_path(str(ROOT / "run.py"))["PLATFORMS"].items():
        targets.setdefault(extras, []).extend((platform, python) for python in pythons)
    project = ("pyproject.toml", "--constraints=constraints.txt")
    return [
        Install(f"run.py [{extras}]", pairs, (), (*project, f"--extra={extras}"))
        for extras, pairs in targets.items()
    ]


def check(routes: list[Route], installs: list[Install]) -> bool:
    """Print a line for each route and for each of `installs`. Return whether none failed."""
    passed, installs = True, list(installs)
    for route in (each for each in routes if each.requirements):
        if not (route.wheels and route.platforms and route.wheels.pythons):
            print(f"FAILED     {route.name}: list its platforms and Python versions in `wheels`")
            passed = False
        elif any(option.startswith("--find-links") for option in route.uv_options):
            print(f"unchecked  {route.name}: its wheels are not on the package index")
        else:
            if route.uv_options:
                print(f"unchecked  {route.name}: the build of PyTorch that uv picks for a driver")
            targets = list(product(route.platforms, route.wheels.pythons))
            installs.append(Install(route.name, targets, tuple(pinned_requirements(route))))
            if alone := route.requirements_without_deps:
                installs.append(Install(f"{route.name} --no-deps", targets, alone, ("--no-deps",)))
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(4) as pool:
        results = pool.map(partial(failures_of, cache=cache), installs)
        for install, failures in zip(installs, results, strict=True):
            for failure in failures:
                print(f"FAILED     {install.name}: {failure}")
            if not failures:
                print(f"passed     {install.name}: {len(install.targets)} targets")
            passed = passed and not failures
    return passed


if __name__ == "__main__":
    sys.exit(not check([*installed_routes().values(), PHONEMISER], launcher_installs()))
