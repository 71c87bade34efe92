"""The commands that the tests look at. Each runs once, when a test first asks for it."""

import functools
import json
import os
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from ..support.commands import harness, python
from ..support.fake_server import FakeServer
from ..support.graphs import dense, write_graph

DATA = Path(__file__).parent / "data"
HISTORY = DATA / "history.jsonl"
CRITERIA = ["startup", "prompts", "cancellation", "parity", "placement", "memory"]
FAST = {"first_token_s": 0, "tok_s": 2000}
QUICK_GATE = "--signals server --poll 0.02 --confirm 1"

_HOST = "--host lab-01"
_TINY = "--model tiny-model --threads 1"
_CELL = "--prompt-tokens 16 --gen-tokens 8 --concurrency 2 --runs 3 --warmup-runs 0"
_BENCH = f"{_HOST} {_CELL} --context-tokens 32 --soak-time 0.2"
_PYTHON_THAT_INSTALLS_NOTHING = """#!/bin/sh
for last; do :; done
if [ "$2" = venv ]; then mkdir -p "$last/bin" && cp "$0" "$last/bin/python"; fi
"""


def pinned(name):
    return tomllib.loads((DATA / name).read_text(encoding="utf-8"))


def command(line):
    return harness(*line.split())


def _once(method):
    @functools.wraps(method)
    def in_the_folder(self):
        with pytest.MonkeyPatch.context() as patch:
            for name in [name for name in os.environ if name.startswith("EDGE_HARNESS_")]:
                patch.delenv(name)
            patch.setenv("EDGE_HARNESS_CACHE", str(self.folder / "cache"))
            patch.chdir(self.folder)
            return method(self)

    return functools.cached_property(in_the_folder)


class Runs:
    """They share a folder, and append to a copy of the release's history there."""

    def __init__(self, folder, model, checkpoint):
        self.folder, self.history = folder, folder / "edge-history.jsonl"
        shutil.copytree(model, folder / "tiny-model")
        shutil.copytree(checkpoint, folder / "tiny-checkpoint")
        shutil.copy(HISTORY, self.history)
        dense(folder / "dense.onnx")

    @_once
    def accept(self):
        return command(f"accept {_HOST} {_TINY} --reference tiny-checkpoint --label rack=4")

    @_once
    def accept_server(self):
        """Parity fails, because this server recites the alphabet."""

        def answer(_, count):  # Only the request to cancel, and its neighbours, need to be slow.
            server.tok_s = 400 if count > 128 or server.running else 1e6
            return [(97 + n % 26, chr(97 + n % 26)) for n in range(count)]

        traits = {"gives_ids": True, "chunk_tokens": 8, "faults": ["no_tokenize"]}
        with FakeServer(**FAST, **traits, answer=answer) as server:
            source = "--reference tiny-checkpoint --dtype float32"
            return command(f"accept {_HOST} --url {server.url} {source}")

    @_once
    def accept_missing(self):
        return command(f"accept {_HOST} --route server")

    @_once
    def parity(self):
        with FakeServer(**FAST) as server:
            return command(f"parity --url {server.url} --history parity.jsonl")

    @_once
    def bench(self):
        return command(f"bench {_BENCH} {_TINY} --benchmarks sweep,soak,graph --graph dense.onnx")

    @_once
    def bench_server(self):
        with FakeServer(**FAST) as server:
            gated = f"--clean-window {QUICK_GATE} --variant gated"
            return command(f"bench {_BENCH} --url {server.url} --benchmarks sweep,soak {gated}")

    @_once
    def devices(self):
        return command("devices")

    @_once
    def routes(self):
        return command("routes")

    @_once
    def setup(self):
        """From a stand-in for Python, so that nothing is downloaded."""
        if sys.platform == "win32":
            pytest.skip("The stand-in is a shell script.")
        Path("stand-in").write_text(_PYTHON_THAT_INSTALLS_NOTHING)
        Path("stand-in").chmod(0o755)
        with pytest.MonkeyPatch.context() as patch:  # No other run may find this environment.
            patch.setenv("EDGE_HARNESS_CACHE", str(self.folder / "setup-cache"))
            return command("setup ort-cpu --python ./stand-in")

    @_once
    def setup_refused(self):
        return command("setup server")

    @_once
    def plan(self):
        return command("plan --route ort-cpu --model tiny-checkpoint --digest-weights")

    @_once
    def plan_refused(self):
        return command("plan --route ort-cpu --model tiny-model --memory-limit 1MiB")

    @_once
    def run(self):
        return command(f"run --route ort-cpu {_TINY} --chat --prompt Hello --max-tokens 4")

    @_once
    def run_refused(self):
        return command(f"run --route ort-cpu {_TINY} --prompt Hello --memory-limit 1MiB")

    @_once
    def run_server(self):
        with FakeServer(**FAST) as server:
            return command(f"run --url {server.url} --prompt Hello --max-tokens 4")

    @_once
    def run_server_broken(self):
        with FakeServer(**FAST, faults=["error_event"]) as server:
            return command(f"run --url {server.url} --prompt Hello")

    @_once
    def place(self):
        return command("place dense.onnx --route ort-cpu --runs 2")

    @_once
    def place_refused(self):
        return command("place dense.onnx --route ort-cpu --mask cpu")

    @_once
    def external_wrong(self):
        write_graph("other.onnx", "(float[1,16] t0) => (float[1,16] t4) { t4 = Neg(t0) }")
        return command("external --graph dense.onnx --route ort-cpu --reference other.onnx")

    @_once
    def gate(self):
        return self._gate("pass")

    @_once
    def gate_failed_command(self):
        return self._gate("raise SystemExit(7)")

    @_once
    def gate_no_window(self):
        with FakeServer(running=1) as server:
            return command(f"gate --metrics-url {server.url} {QUICK_GATE} --window-timeout 0.1")

    def _gate(self, code):
        with FakeServer() as server:
            options = f"--metrics-url {server.url} {QUICK_GATE} --json -".split()
            return python("-m", "edge_harness", "gate", *options, "--", sys.executable, "-c", code)

    @_once
    def history_list(self):
        return harness("history", "list", "--history", self._copy("listed.jsonl"))

    @_once
    def history_merge(self):
        return harness("history", "merge", self._copy("sent.jsonl"), "--history", "merged.jsonl")

    @_once
    def history_import(self):
        speed = {"mean": 20.0, "std": 0.1, "values": [19.9, 20.0, 20.1]}
        cell = {"concurrency": 2, "context": 0, "prompt": 512, "gen": 64, "tg_tps": speed}
        run = {"ts": "2026-03-01T01:00:00+00:00", "model": "example/model", "cells": [cell]}
        setup = {"image": "vllm:7", "config": "FP8", "backend": "FlashInfer"}
        Path("mjolnir.jsonl").write_text(json.dumps(run | setup | {"gate": {"clean": True}}))
        return command("history import mjolnir.jsonl --host thor --history imported.jsonl")

    @_once
    def history_schema(self):
        return command("history schema")

    @_once
    def compare(self):
        """The release's history, against the same runs made later and a hundred times worse."""
        with self._copy("worse.jsonl").open("a", encoding="utf-8") as file:
            for record in map(json.loads, HISTORY.read_text(encoding="utf-8").splitlines()):
                record |= {"run_id": f"{record['run_id']}-worse", "ts": "2099-01-01T00:00:00Z"}
                record["environment"]["versions"]["python"] = "4.0.0"
                for metric in record["metrics"].values():
                    factor = 100 if metric["better"] == "lower" else 0.01
                    metric["values"] = [value * factor for value in metric["values"]]
                print(json.dumps(record), file=file)
        return command("compare --history worse.jsonl")

    @_once
    def report(self):
        history = self._copy("reported.jsonl")
        return command(f"report --history {history} --output report.html --output report.md")

    @_once
    def matrix(self):
        shutil.copy(DATA / "profile.toml", ".")
        return harness("matrix", shutil.copy(DATA / "edge-hosts.toml", "."))

    @_once
    def bad_option(self):
        return command("plan --max-model-len many")

    def _copy(self, name):
        return Path(shutil.copy(HISTORY, name))


def key_paths(value, prefix=""):
    """Every key of a JSON value, as in `refusals[].code`."""
    if isinstance(value, list):
        return {path for each in value for path in key_paths(each, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    children = {f"{prefix}.{key}".lstrip("."): each for key, each in value.items()}
    return set(children).union(*(key_paths(each, path) for path, each in children.items()))


def pinned_paths(table):
    """The same, from a table of keys.toml."""
    return {f"{place}.{key}".lstrip(".") for place, keys in table.items() for key in keys.split()}


def as_option(flag, value):
    if value is True:
        return flag
    if isinstance(value, dict):
        value = [f"{key}={each}" for key, each in value.items()]
    return f"{flag}={','.join(map(str, value)) if isinstance(value, list) else value}"
