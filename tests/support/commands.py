"""Helpers that run the product as a user does."""

import io
import json
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import psutil

from edge_harness.cli.main import main

ROOT = Path(__file__).parents[2]


@dataclass
class Ran:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def records(self):
        return {record["name"]: record for record in self.json["records"]}

    @property
    def last_line(self):
        return self.stdout.splitlines()[-1]


def python(*arguments, cwd=None):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, encoding="utf-8", timeout=600)
    return Ran(done.returncode, done.stdout, done.stderr)


def harness(*arguments):
    """Run the command in this process, which saves each test a second or two of imports."""
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        status = main([*map(str, arguments), "--json", "-"])
    return Ran(status, stdout.getvalue(), stderr.getvalue())


def harness_process(*arguments):
    return python("-m", "edge_harness", *arguments, "--json", "-")


def run_pytest(*arguments, cwd=None):
    unused = ("-p", "no:cacheprovider", "-p", "no:hypothesispytest", "-p", "no:anyio")
    return python("-m", "pytest", *unused, *arguments, cwd=cwd)


def read_history(path="edge-history.jsonl"):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, within_s):
    deadline = time.monotonic() + within_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return bool(condition())
