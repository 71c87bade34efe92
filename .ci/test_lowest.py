"""Run a part of tests/ on the lowest versions that pyproject.toml allows.

test_lowest.py DIR      DIR is what .ci/envs/lowest.sh built
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[1]
# For each environment, the tests that use its dependencies.
TESTS = {
    "export": [
        "tests/acceptance/test_worker_criteria.py::test_the_same_worker_without_a_fault_passes",
        "tests/models/test_hub.py",  # huggingface_hub
        "tests/tasks/inference/test_classification.py::test_a_checkpoint_passes_every_criterion",
    ],
    "ort": [
        "tests/backends/server/test_metrics.py",  # prometheus_client
        "tests/backends/server/test_session.py",  # aiohttp, yarl
        "tests/cli/test_place.py",  # numpy, onnx, onnxruntime, protobuf
        "tests/cli/test_progress.py",  # rich, tqdm
        "tests/machine",  # nvidia-ml-py, psutil
        "tests/models/test_tokenizer.py",  # jinja2, tokenizers
        "tests/planning/test_device_lock.py",  # filelock, platformdirs
        "tests/plugin/test_benchmarks.py",  # pytest, pytest-asyncio, pytest-benchmark
        "tests/remote",  # packaging
        "tests/tasks/inference/test_pictures.py",  # pillow
        "tests/tasks/speech/test_audio.py",  # jiwer, soundfile
        "tests/results/test_matrix.py",  # msgspec
        "tests/results/test_reading.py",
        "tests/results/test_report.py",  # jinja2, markupsafe
        "tests/results/test_compare_noise.py",  # scipy
    ],
}


def untested_bounds(folder: Path) -> list[str]:
    """Return the requirements whose lower bound is missing, or is in no environment."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]
    sites = [str(site) for site in folder.glob("*/lib/python3*/site-packages")]
    installed = {
        (canonicalize_name(each.name), Version(each.version).release[:digits])
        for each in metadata.distributions(path=sites)
        for digits in (2, 3)  # 12.560.30 is the first release of 12.560.
    }
    untested = []
    for wanted in (Requirement(it) for each in (project["dependencies"], *extras) for it in each):
        bounds = [it.version for it in wanted.specifier if it.operator == ">="]
        bounds = [it if "." in it else f"{it}.0" for it in bounds]
        lowest = {(canonicalize_name(wanted.name), Version(it).release) for it in bounds}
        if wanted.name != project["name"] and not lowest & installed:
            untested.append(str(wanted))
    return untested


def main(folder: Path, scratch: Path) -> None:
    if untested := untested_bounds(folder):
        sys.exit(f"Cannot install the lower bound of {', '.join(untested)}. Raise the bound.")
    for extra, tests in TESTS.items():
        # conda-forge's PyTorch needs its own C++ library, even if a wheel loads one first.
        env = {**os.environ, "LD_LIBRARY_PATH": str(folder / extra / "lib")}
        env["EDGE_TEST_TINY_MODEL"] = str(scratch / "model")  # The first run exports it.
        pytest = [folder / extra / "bin/python", "-m", "pytest", "-q", "-p", "no:cacheprovider"]
        if subprocess.call([*pytest, "-n", "2", *tests], cwd=ROOT, env=env):
            sys.exit("Tests fail on the lowest versions. Fix the code, or raise the bound.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).absolute(), Path(scratch))
