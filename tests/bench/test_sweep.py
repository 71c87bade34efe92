import statistics

import pytest

from edge_harness import BadInput, open_engine
from edge_harness.bench import batches
from edge_harness.bench.cells import Cell
from edge_harness.bench.soak import Soak, run_soak
from edge_harness.bench.speeds import Batch, Timeline
from edge_harness.bench.sweep import CellRuns, detect_prefix_cache, run_cell

from ..support.fake_server import FakeServer


async def sweep(cell, warmup_runs=0, **traits):
    with FakeServer(**{"tok_s": 2000, "first_token_s": 0} | traits) as server:
        async with open_engine(url=server.url, runs=2, warmup_runs=warmup_runs) as engine:
            await run_cell(engine, runs := CellRuns(cell))
    return runs, [request.get("prompt") for request in server.requests]


async def test_each_request_has_the_exact_length_and_a_first_token_of_its_own():
    runs, prompts = await sweep(Cell(20, 9, 30, 3), warmup_runs=1, chunk_tokens=3)

    assert [len(prompt) for prompt in prompts] == [50] * 9
    assert len({prompt[0] for prompt in prompts}) == 9
    counts = {name: len(values) for name, values in runs.samples().items()}
    assert (counts["ttft_s"], counts["prefill_tok_s"]) == (6, 2)
    assert runs.to_json()["prefix_cache"] is None


async def test_the_cached_phase_repeats_the_context_and_nothing_after_it():
    runs, (cold, *warm) = await sweep(Cell(20, 2, 30, 1, "cached"))

    assert [prompt[:30] for prompt in warm] == [cold[:30]] * 2
    assert len({prompt[30] for prompt in (cold, *warm)}) == 3
    assert runs.prefix_cache.basis == "timing"
    ttft_s, prefill = (runs.samples()[name][0] for name in ("ttft_s", "prefill_tok_s"))
    assert prefill * ttft_s == pytest.approx(20)


@pytest.mark.parametrize(
    ("warm_s", "reported", "verdict"),
    [
        (0.1, 0, (False, "reported")),
        (1.0, 896, (True, "reported")),
        (0.2, None, (True, "timing")),
        (0.9, None, (False, "timing")),
    ],
)
def test_a_cache_is_claimed_only_on_evidence(warm_s, reported, verdict):
    cold, warm = Timeline(0, 0, [1.0], 1000), Timeline(0, 0, [warm_s], 1000, reported)
    seen = detect_prefix_cache(Cell(100, 1, 900, 1, "cached"), [cold], [warm])
    assert (seen.was_used, seen.basis) == verdict


async def test_a_backend_without_a_prefix_cache_is_never_credited_with_one(open_tiny):
    async with open_tiny(runs=1, warmup_runs=0) as engine:
        await run_cell(engine, runs := CellRuns(Cell(8, 2, 32, 1, "cached")))
    assert (runs.prefix_cache.was_used, runs.prefix_cache.basis) == (False, "backend")


@pytest.mark.parametrize("fault", ["error_event", "no_finish_reason", "stops_at_eos"])
async def test_a_failed_request_is_counted_and_gives_no_sample(fault):
    runs, _ = await sweep(Cell(8, 30, 0, 2), faults={fault})
    assert (runs.to_json()["failed_requests"], runs.samples()) == (4, {})
    assert runs.explain_failures().startswith("4 of 4 requests failed")


@pytest.mark.parametrize(
    ("traits", "why"),
    [
        ({"faults": {"sends_a_sixth"}}, "counted 60 tokens, but its text has only about 10"),
        ({"faults": {"overcounts"}, "gives_ids": True}, "counted 60 tokens"),
        ({"faults": {"zero_usage"}, "chunk_tokens": 4}, "no token count"),
        ({"faults": ["only_done", "no_usage"], "chunk_tokens": 4}, "no token count"),
        ({"faults": {"zero_usage"}}, None),
        ({"faults": ["bare_cr", "only_done"]}, None),
        ({"faults": ["chat_only", "tool_calls"], "owned_by": "library"}, None),
        ({"faults": ["empty_text", "withholds_empty"]}, None),
        ({"faults": {"lone_first_token"}, "chunk_tokens": 6}, None),
    ],
    ids=str,
)
async def test_only_counts_that_agree_with_the_stream_give_samples(traits, why):
    runs, _ = await sweep(Cell(8, 60, 0, 1), **traits)
    assert not runs.failures
    if why:
        assert (why in runs.why_untimed, runs.samples()) == (True, {})
    else:
        assert (runs.why_untimed, len(runs.samples()["itl_s"]) > 2 * 30) == (None, True)


@pytest.mark.parametrize(("untimed_runs", "samples"), [(0, 4), (2, 2), (3, 0)])
def test_a_run_with_an_untimed_request_gives_no_sample(untimed_runs, samples):
    timeline = Timeline(0, 0, [1.0, 2.0], 8)
    batches = [Batch([timeline], untimed=["A burst."] * (n < untimed_runs)) for n in range(4)]
    runs = CellRuns(Cell(8, 2, 0, 2), batches)
    assert len(runs.samples().get("ttft_s", [])) == samples
    assert (runs.why_untimed is None) is bool(samples)
    assert ("A burst." in f"{runs.why_untimed} {runs.to_json()['summary']}") is bool(untimed_runs)


async def test_a_cell_that_cannot_fit_names_the_options():
    with pytest.raises(BadInput, match="--prompt-tokens"):
        await sweep(Cell(100, 30, 0, 1), context=128)


@pytest.mark.parametrize(("busy_s", "says_so"), [(0.1, False), (0.95, True)])
def test_an_overloaded_client_is_reported_even_after_a_long_prefill(busy_s, says_so):
    batch = Batch([Timeline(0, 0, [9.0, 10.0], 8)], duration_s=10, client_busy_s=busy_s)
    evidence = CellRuns(Cell(8, 2, 0, 1), [batch], is_timed_by_client=True).to_json()
    assert evidence["client"]["is_bottleneck"] is says_so
    assert ("bottleneck" in (evidence["summary"] or "")) is says_so


async def test_energy_is_the_meters_gain_over_the_tokens(monkeypatch):
    readings = iter([10.0, 14.0, 20.0, 28.0])
    meter = batches.EnergyMeter({"a meter": lambda: next(readings)})
    monkeypatch.setattr(batches.EnergyMeter, "find", lambda _: meter)
    runs, _ = await sweep(Cell(8, 4, 0, 2))
    assert (runs.samples()["energy_j_per_token"], runs.energy_sources) == ([0.5, 1], ["a meter"])


async def test_a_soak_shows_a_server_that_slows_and_leaks():
    leaked = []

    def answer(_, count):
        leaked.append(b"x" * (32 << 20))
        server.tok_s = 5 if len(leaked) > 1 else 10_000
        return [(97, "a")] * count

    with FakeServer(first_token_s=0, answer=answer) as server:
        async with open_engine(url=server.url, warmup_runs=0, soak_time=0.001) as engine:
            await run_soak(engine, soak := Soak(CellRuns(Cell(8, 5, 0, 1))))

    initial, sustained, ratio = map(statistics.median, soak.samples().values())
    assert soak.to_json()["sustained_ratio"] == ratio == sustained / initial < 1
    assert soak.to_json()["memory_growth_bytes"] > 16 << 20
    assert "Warning: the speed fell" in soak.to_json()["summary"]
    first, last = soak.timeline
    assert (first.time_s < last.time_s, [first.tok_s, last.tok_s]) == (True, [initial, sustained])
