"""Builders for histories of several models, with the evidence that the report shows."""

from .histories import SETUP, acceptance, rate, record

LOAD = {"prompt_tokens": 64, "gen_tokens": 32, "context_tokens": 0, "concurrency": 1}
MIB = 1 << 20


def metric(value, unit="", better="lower", **more):
    return {"unit": unit, "better": better, "values": [value], **more}


def accepted(model, dtype, kl, mib, verdict="PASS", day=0, setup=(), definition=None, **fields):
    criteria = {
        "parity": {"metrics": {"kl_source": metric(kl, "nats", definition=definition)}},
        "memory": {"evidence": {"peak_bytes": mib * MIB, "budget_bytes": 2 * mib * MIB}},
    }
    fields = {"run_id": f"accept-{day}-{dtype}", **fields}
    params = {**SETUP, "dtype": dtype, **dict(setup)}
    return acceptance(day, verdict, criteria, model=model, params=params, **fields)


def timed(model, dtype, speed, day=0, load=LOAD, setup=(), **fields):
    params = {**SETUP, "dtype": dtype, **dict(setup)}
    metrics = {"decode_tok_s": rate([speed * 0.9, speed * 1.1]), "ttft_s": metric(4 / speed, "s")}
    run = {"model": model, "run_id": f"bench-{day}-{dtype}-{params['threads']}"}
    run |= {key: fields.pop(key) for key in ("host", "route") if key in fields}
    return [
        record(day, **{"params": params | load, "metrics": metrics, **run, **fields}),
        record(day, kind="run", name="benchmarks", params=params, **run),
    ]


def four_cases():
    """Two models in two precisions. The fastest, the smallest and the most accurate all differ."""
    cases = [
        ("org/small", "float32", 40, 0.002, 700),
        ("org/small", "int4", 90, 0.3, 400),
        ("org/large", "float32", 15, 0.001, 1800),
        ("org/large", "int4", 50, 0.2, 300),
    ]
    return [
        each
        for model, dtype, speed, kl, mib in cases
        for each in (*accepted(model, dtype, kl, mib), *timed(model, dtype, speed))
    ]


def recogniser(dtype, wer, rtf, changed=(), model="whisper"):
    task = {"task": "automatic-speech-recognition"}
    params = {**SETUP, "dtype": dtype, **task}
    evidence = {"samples": 50, "changed_count": len(changed), "changed": list(changed)}
    accuracy = {"accuracy": {"metrics": {"wer": metric(wer, "ratio")}, "evidence": evidence}}
    # The samples differ, because a quantised model leaves out those that calibrated it.
    metrics = {"latency_s": metric(rtf * 5, "s"), "rtf": metric(rtf, "ratio", definition=dtype)}
    return [
        *acceptance(0, "PASS", accuracy, model=model, params=params, run_id=f"asr-{dtype}"),
        *timed(model, dtype, 1, load={}, setup=task, name="inference", metrics=metrics),
    ]


def soak(model="org/small", warning="Warning: the speed fell to 25% under load."):
    timeline = [
        {
            "time_s": at,
            "tok_s": 80 if at < 60 else 20,
            "temperature_c": 50 + at / 4,
            "power_w": None,
        }
        for at in range(5, 125, 5)
    ]
    evidence = {"timeline": timeline, "sustained_ratio": 0.25, "warning": warning}
    evidence["summary"] = "sustained 20.0 tok/s, 25% of the initial 80.0\nmore"
    metrics = {"sustained_tok_s": rate([20])}
    return timed(model, "int4", 1, day=1, name="soak", metrics=metrics, evidence=evidence)


def ab_test(day=0, label="threads=1", **changes):
    side = {"route": "ort-cpu", "model": "org/small", "dtype": "int4", "versions": {}}
    shared = {"params": LOAD, "unit": "tok/s", "better": "higher"}
    measured = {"a": 100.0, "b": 80.0, "ratio": 0.8, "interval": [0.78, 0.82]}
    evidence = {
        "a": {**side, "label": "threads=2"},
        "b": {**side, "label": label},
        "verdict": "regressed",
        "comparisons": [
            {"metric": "decode_tok_s", "verdict": "regressed", **shared, **measured},
            {"metric": "prefill_tok_s", "verdict": "inconclusive", **shared},
        ],
        "outputs": {"agree": False, "detail": "token 3 differs"},
        **{"threshold": 0.05, "pairs": 24, "seconds": 9.0, "in_blocks": False, "notes": []},
        **changes,
    }
    return record(day, run_id=f"ab-{day}", name="ab", outcome="failed", evidence=evidence)
