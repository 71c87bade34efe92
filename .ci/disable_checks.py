"""Disable each `assert` and `raise` of acceptance/ in turn, and expect a test to fail.

    .venv/bin/python .ci/disable_checks.py [LOG]

LOG says which tests trigger which check, so that only those tests are run. .ci/run writes it
during the ordinary tests, with tests/support/control_log.py. Without LOG, the negative controls
are run first to write it. Checks are disabled in copies of the repository.
"""

import ast
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

from tests.support import fork_server

ROOT = Path(__file__).resolve().parents[1]
ACCEPTANCE = ROOT / "acceptance"
CONTROLS = ("tests/test_*criteria.py", "tests/acceptance/test_*.py")
AT_ONCE = 2
# The marker file proves that the test reached the check, and did not fail for an earlier reason.
DISABLED = """
try:
    {check}
except Exception:
    open({mark!r}, "w").close()
"""


def find_checks() -> list[tuple[Path, ast.stmt]]:
    checks = [
        (path, node)
        for path in ACCEPTANCE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Assert | ast.Raise)
    ]
    return sorted(checks, key=lambda check: (check[0], check[1].lineno))


def without_check(path: Path, line: int, mark: Path) -> str:
    """Return the file's source, in which the check on `line` only creates `mark`."""

    class Disable(ast.NodeTransformer):
        def visit_Assert(self, node: ast.stmt) -> object:
            if node.lineno != line:
                return node
            return ast.parse(DISABLED.format(check=ast.unparse(node), mark=str(mark))).body

        visit_Raise = visit_Assert

    return ast.unparse(Disable().visit(ast.parse(path.read_bytes())))


def run_pytest(root: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments],
        cwd=root,
        env={**os.environ, "PYTHONPATH": str(root)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def write_log(log: Path) -> Path:
    files = [str(path) for pattern in CONTROLS for path in sorted(ROOT.glob(pattern))]
    if not files:
        sys.exit(f"No file matches {' or '.join(CONTROLS)}. Correct CONTROLS in {__file__}.")
    logging = ("-p", "tests.support.control_log", f"--control-log={log}")
    ran = run_pytest(ROOT, *files, *logging, f"-n{AT_ONCE}", "--dist=worksteal")
    if ran.returncode:
        sys.exit(f"{ran.stdout}\nThe controls fail with every check in place. Fix them first.")
    return log


def tests_that_trigger(path: Path, check: ast.stmt, log: Path) -> list[str]:
    """Return the ids of the tests that make the check raise, with the quickest first."""
    entries = sorted(map(json.loads, log.read_text(encoding="utf-8").splitlines()))
    lines = range(check.lineno, check.end_lineno + 1)
    tests = [test for _, test, file, line in entries if ACCEPTANCE / file == path and line in lines]
    return list(dict.fromkeys(tests))


def try_without(path: Path, check: ast.stmt, log: Path) -> tuple[bool, str]:
    """Return whether a test fails without the check, and a line for the report."""
    name = f"{path.relative_to(ROOT)}:{check.lineno}"
    tests = tests_that_trigger(path, check, log)
    if not tests:
        return False, f"{name} IS NOT GUARDED: no test triggers it. Add a negative control."
    with tempfile.TemporaryDirectory() as folder:
        copy, mark = Path(folder, "copy"), Path(folder, "triggered")
        # Another run's half-written bytecode would vanish during the copy.
        shutil.copytree(ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "*.pyc.*"))
        (copy / path.relative_to(ROOT)).write_text(without_check(path, check.lineno, mark), "utf-8")
        for test in tests:
            mark.unlink(missing_ok=True)
            ran = run_pytest(copy, test)
            if ran.returncode == 1 and mark.exists():
                return True, f"{name} is guarded by {test}"
            if ran.returncode:
                return False, f"{ran.stdout}\n{name} WAS NOT TESTED: {test} broke, as shown above."
    return False, f"{name} IS NOT GUARDED: {', '.join(tests)} passed without it."


def main(scratch: Path) -> None:
    os.environ.setdefault("EDGE_TEST_TINY_MODEL", str(scratch / "tiny-model"))
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if not (checks := find_checks()):
        sys.exit(f"{ACCEPTANCE} has no checks.")
    log = Path(sys.argv[1]) if sys.argv[1:] else write_log(scratch / "controls.jsonl")
    unguarded, cores = 0, cycle(os.sched_getaffinity(0))
    # Each thread's tests get one core, because runtimes' threads spin while they wait.
    with ThreadPoolExecutor(
        AT_ONCE, initializer=lambda: os.sched_setaffinity(0, [next(cores)])
    ) as pool:
        for is_guarded, line in pool.map(lambda check: try_without(*check, log), checks):
            print(line, flush=True)
            unguarded += not is_guarded
    if unguarded:
        sys.exit(f"No test guards {unguarded} of the {len(checks)} checks. See the lines above.")
    print(f"A test guards each of the {len(checks)} checks.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, fork_server.serving():
        main(Path(folder))
