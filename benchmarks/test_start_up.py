"""Measure the start-up time that the plugin adds to an unrelated pytest run."""

import statistics
import subprocess
import sys
import time

import pytest

from edge_harness.bench.ab.pairing import measure_pairs

PAIRS = 40


def seconds_of(*arguments, cwd):
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=cwd, check=True, capture_output=True)
    return time.perf_counter() - started


@pytest.mark.peers
@pytest.mark.edge_benchmark
async def test_start_up(edge_record, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Installs have bytecode.
    (tmp_path / "test_unrelated.py").write_text("def test_sum():\n    assert sum([1, 2]) == 3\n")

    async def without_plugin(_):
        return {"s": seconds_of("-m", "pytest", "-p", "no:edge_harness.plugin", cwd=tmp_path)}

    async def with_plugin(_):
        return {"s": seconds_of("-m", "pytest", cwd=tmp_path)}

    pairs = await measure_pairs(without_plugin, with_plugin, {"s": "lower"}, max_pairs=PAIRS)
    helps = [seconds_of("-m", "edge_harness", "--help", cwd=tmp_path) for _ in range(PAIRS)]
    times = {"with_s": pairs.b["s"], "without_s": pairs.a["s"], "help_s": helps}
    for name, samples in times.items():
        edge_record.metric(name, samples, unit="s", better="lower")

    ratio, bare_ms = pairs.ratio("s"), statistics.median(pairs.a["s"]) * 1000
    added_ms, low, high = (bare_ms * (it - 1) for it in (ratio.value, ratio.low, ratio.high))
    edge_record(
        summary=f"the plugin adds {added_ms:.0f} ms ({low:.0f} to {high:.0f}) to {bare_ms:.0f} ms; "
        f"--help takes {statistics.median(helps) * 1000:.0f} ms"
    )
    assert added_ms < 30
    assert statistics.median(helps) < 0.3
