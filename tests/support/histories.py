"""Builders for test histories, in the format that the plugin writes."""

import json
import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

CRITERIA = ("startup", "prompts", "cancellation", "parity", "placement", "memory")
CLEAN = {"clean": True, "reasons": []}
DIRTY = {"clean": False, "reasons": ["another process used 1.2 cores"]}
SETUP = {"dtype": "float32", "device": "cpu", "threads": 2, "emulated": False}
_START = datetime(2026, 11, 1, 3, tzinfo=UTC)
_OUTCOMES = {"PASS": "passed", "FAIL": "failed"}


def record(day=0, **fields):
    when = _START + timedelta(days=day)
    return {
        "schema": 1,
        "kind": "benchmark",
        "run_id": f"run-{day}",
        "ts": when.isoformat(),
        "host": "lab-01",
        "route": "ort-cpu",
        "model": "tiny",
        "name": "sweep",
        "outcome": "passed",
        "params": SETUP,
        **fields,
    }


def samples(level, count=6, noise=0.01, seed=0):
    generator = random.Random(f"{level} {seed}")
    return [level * generator.gauss(1, noise) for _ in range(count)]


def rate(values, **more):
    return {"unit": "tok/s", "better": "higher", "values": values, **more}


def sweep(day, level, count=6, noise=0.01, **fields):
    metrics = {"decode_tok_s": rate(samples(level, count, noise, day))}
    return record(day, **{"metrics": metrics, "window": CLEAN, **fields})


def sweeps(*levels, **fields):
    return [sweep(day, level, **fields) for day, level in enumerate(levels)]


def acceptance(day, verdict="PASS", criteria=None, **fields):
    """Return the records of one acceptance run.

    `criteria` overrides a criterion's fields, or omits the criterion with None. Without `verdict`,
    the run has no final record.
    """
    own = {**{name: {} for name in CRITERIA}, **(criteria or {})}
    records = [
        record(day, **{"kind": "criterion", "name": name, **fields, **changes})
        for name, changes in own.items()
        if changes is not None
    ]
    closing = {"outcome": _OUTCOMES.get(verdict, "skipped"), "evidence": {"verdict": verdict}}
    end = record(day, **{**fields, "kind": "run", "name": "acceptance", **closing})
    return [*records, end] if verdict else records


def grid(day, level, setup=SETUP, closed=True, **fields):
    """Return the records of a sweep over concurrency and context length."""
    records = []
    for context in (0, 1024, 4096):
        for concurrency in (1, 2, 4):
            total = level * concurrency**0.7 / (1 + context / 9000)
            shape = {"prompt_tokens": 512, "gen_tokens": 128, "context_tokens": context}
            waits = samples((512 + context) * concurrency / level / 40, noise=0.02, seed=day)
            metrics = {
                "total_decode_tok_s": rate(samples(total, noise=0.02, seed=day)),
                "ttft_s": {"unit": "s", "better": "lower", "values": waits},
            }
            params = {**setup, **shape, "concurrency": concurrency}
            records.append(
                record(day, params=params, metrics=metrics, **{"window": CLEAN, **fields})
            )
    end = record(day, **{**fields, "kind": "run", "name": "benchmarks", "params": setup})
    return [*records, end] if closed else records


def write(records, path="edge-history.jsonl"):
    Path(path).write_text("".join(json.dumps(each) + "\n" for each in records))
    return path
