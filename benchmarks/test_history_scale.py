"""The cost of `compare` and `report`, against merely parsing the same history."""

import io
import json
import random
import time
from contextlib import redirect_stdout
from datetime import UTC, datetime, timedelta

import pytest

from edge_harness.cli.main import main
from edge_harness.config.settings import CRITERIA

SIZES = (10_000, 100_000)
ROUNDS = 2
MAX_RATIO_TO_PARSING = 5
MAX_GROWTH_PER_RECORD = 1.5
MAX_PAGE_BYTES = 10_000_000
RATES = ("decode_tok_s", "total_decode_tok_s", "prefill_tok_s", "peak_tok_s")
TIMES = ("ttfr_s", "ttft_s", "itl_s")


@pytest.mark.peers
@pytest.mark.edge_benchmark
def test_history_scale(edge_record, tmp_path):
    page = tmp_path / "report.html"
    commands = {"compare": ["compare"], "report": ["report", f"--output={page}"]}
    seconds = {}
    for size in SIZES:
        history = tmp_path / f"{size}.jsonl"
        with history.open("w") as file:
            for _, record in zip(range(size), fleet(), strict=False):
                print(json.dumps(record), file=file)
        for _ in range(ROUNDS):
            seconds.setdefault(("parse", size), []).append(timed(parse, history))
            for name, arguments in commands.items():
                seconds.setdefault((name, size), []).append(timed(run, arguments, history))
        history.unlink()

    best = {key: min(samples) for key, samples in seconds.items()}
    small, large = SIZES
    ratios = {name: best[name, large] / best["parse", large] for name in commands}
    growth = {name: best[name, large] / best[name, small] * small / large for name in commands}
    for (name, size), samples in seconds.items():
        edge_record.metric(f"{name}_{size}_s", samples, unit="s", better="lower")
    lines = [
        f"{name}: {best[name, large]:.1f} s for {large:,} records, {ratios[name]:.1f}x json.loads, "
        f"and {growth[name]:.2f}x the time per record of {small:,}"
        for name in commands
    ]
    edge_record(summary="; ".join([*lines, f"the page is {page.stat().st_size / 1e6:.1f} MB"]))

    assert max(ratios.values()) <= MAX_RATIO_TO_PARSING
    assert max(growth.values()) <= MAX_GROWTH_PER_RECORD
    assert page.stat().st_size < MAX_PAGE_BYTES


def timed(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def parse(history):
    with history.open() as file:
        for line in file:
            json.loads(line)


def run(arguments, history):
    with redirect_stdout(io.StringIO()):
        assert main([*arguments, f"--history={history}"]) in (0, 3)


def fleet():
    """Yield the nightly records of five hosts with two routes: criteria and nine sweep cells."""
    generator = random.Random(0)
    for night in range(10**6):
        when = datetime(2025, 1, 1, tzinfo=UTC) + timedelta(days=night)
        for host in range(5):
            for route in ("ort-cpu", "ort-dml"):
                shared = {
                    "schema": 1,
                    "run_id": f"{when:%Y%m%dT%H%M%SZ}-{host:08x}",
                    "ts": when.isoformat(),
                    "host": f"lab-{host:02}",
                    "route": route,
                    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
                    "outcome": "passed",
                    "reason": None,
                    "params": {
                        "dtype": "float32",
                        "device": "cpu",
                        "threads": 8,
                        "emulated": False,
                    },
                    "environment": environment(night),
                }
                for record in nightly(generator, shared["params"]):
                    yield {**shared, **record}


def nightly(generator, setup):
    for name in CRITERIA:
        evidence = {"summary": "passed", "peak_bytes": 1 << 30, "budget_bytes": 3 << 29}
        yield {"kind": "criterion", "name": name, "markers": ["m0", name], "evidence": evidence}
    yield {"kind": "run", "name": "acceptance", "evidence": {"verdict": "PASS"}}
    for context in (0, 1024, 4096):
        for concurrency in (1, 2, 4):
            shape = {"prompt_tokens": 512, "context_tokens": context, "concurrency": concurrency}
            yield {
                "kind": "benchmark",
                "name": "sweep",
                "params": {**setup, **shape},
                "metrics": {name: metric(generator, name) for name in (*RATES, *TIMES)},
                "window": {"clean": generator.random() > 0.02, "reasons": []},
            }
    yield {"kind": "run", "name": "benchmarks", "evidence": {"verdict": "PASS"}}


def metric(generator, name):
    unit, better, level = ("tok/s", "higher", 57) if name in RATES else ("s", "lower", 0.2)
    level *= generator.gauss(1, 0.02)
    values = [level * generator.gauss(1, 0.03) for _ in range(6)]
    return {"unit": unit, "better": better, "values": values}


def environment(night):
    runtime = {"python": "3.11.7", "onnxruntime": f"1.{24 + night // 90}.0", "numpy": "2.4.6"}
    return {
        "versions": {"harness": "0.1.0", "runtime": runtime, "driver": f"32.0.{night // 7}"},
        "processor": "AMD Ryzen AI 9 HX 370",
        "power": {"plugged_in": True, "battery_percent": None, "nvpmodel": None},
        "variables": {"ORT_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"},
        "command": ["pytest", "benchmarks", "--clean-window"],
        "git_commit": f"{night:040x}",
    }
