"""Measure the start-up time that the plugin adds to an unrelated pytest run."""

import random
import subprocess
import sys
import time

import pytest

from edge_harness.results.compare.statistics import median_with_interval

PAIRS = 40


def seconds_of(*arguments, cwd):
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=cwd, check=True, capture_output=True)
    return time.perf_counter() - started


@pytest.mark.peers
@pytest.mark.edge_benchmark
def test_start_up(edge_record, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Installs have bytecode.
    (tmp_path / "test_unrelated.py").write_text("def test_sum():\n    assert sum([1, 2]) == 3\n")
    sides = {
        "with_s": ("-m", "pytest"),
        "without_s": ("-m", "pytest", "-p", "no:edge_harness.plugin"),
        "help_s": ("-m", "edge_harness", "--help"),
    }
    shuffler, times = random.Random(0), {name: [] for name in sides}
    for _ in range(1 + PAIRS):
        for name in shuffler.sample(list(sides), len(sides)):
            times[name].append(seconds_of(*sides[name], cwd=tmp_path))
    for name, samples in times.items():
        del samples[0]
        edge_record.metric(name, samples, unit="s", better="lower")

    added = median_with_interval([a - b for a, b, _ in zip(*times.values(), strict=True)])
    bare, help_s = (median_with_interval(times[name]).median for name in ("without_s", "help_s"))
    edge_record(
        summary=f"the plugin adds {added.median * 1000:.0f} ms "
        f"(95% interval {added.low * 1000:.0f} to {added.high * 1000:.0f}) "
        f"to {bare * 1000:.0f} ms; --help takes {help_s * 1000:.0f} ms"
    )
    assert added.median < 0.03
    assert help_s < 0.3
