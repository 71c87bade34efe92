"""Compare the harness's decode speed with the runtime's own loop in a single process."""

import asyncio
import random
import statistics
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from peer_calls import Timed

import edge_harness
from edge_harness.client.worker import Worker
from edge_harness.planning.ledger import LEDGER
from edge_harness.results.compare.statistics import median_with_interval
from edge_harness.worker.wire.calls import LoadDecoder, LoadGenai

PROMPT = "Powers of two: 1, 2, 4, 8, 16, 32, 64,"
WARM_UP_PAIRS = 3


@dataclass(frozen=True)
class Peer:
    name: str
    script: str
    pairs: int
    tokens: int
    settle_s: float
    """A runtime's threads spin for a while after its last step."""


PEERS = {
    "ort": Peer("onnxruntime-genai", "genai_peer.py", pairs=150, tokens=32, settle_s=0.1),
    "torch": Peer("transformers", "transformers_peer.py", pairs=60, tokens=16, settle_s=0.1),
    "vllm": Peer("vllm.LLM", "vllm_peer.py", pairs=50, tokens=16, settle_s=1.1),
}


@pytest.fixture
def peer(edge_route):
    if not edge_route.uses_cpu_provider:
        pytest.skip("The comparison is defined for the CPU routes.")
    return PEERS[edge_route.name.partition("-")[0]]


@pytest.mark.peers
@pytest.mark.edge_benchmark
async def test_decode_overhead(peer, edge_route, edge_plan, edge_engine, edge_record):
    prompt = edge_engine.tokenizer.encode(PROMPT)
    load = edge_engine.loading.call
    if isinstance(load, LoadDecoder):
        sizes = load.threads, load.max_length, load.chunk_tokens, load.sequences
        load = LoadGenai(load.provider, *sizes, str(Path(load.graph).parent), on_cpu=True)
    importable = {"PYTHONPATH": str(Path(edge_harness.__file__).parents[1])}
    peer_route = replace(
        edge_route,
        spec=replace(edge_route.spec, env={**edge_route.spec.env, **importable}),
        worker_script=Path(__file__).with_name(peer.script),
    )
    reservation = LEDGER.reserve("The peer", edge_engine.worker.reservation.pools, None)

    async def harness():
        stream = await edge_engine.submit(prompt, max_tokens=peer.tokens, ignore_eos=True)
        events = (await stream.finish()).events
        # Use arrival times, not the worker's timestamps, so that the link's delay is included.
        return stream.token_ids, events[-1].received_s - events[0].received_s

    async def plain():
        return await worker.call(Timed(prompt, peer.tokens))

    async with await Worker.start(peer_route, peer.name, reservation) as worker:
        await worker.call(load)
        rates = await interleave([harness, plain], peer)

    ratios = [mine / other for mine, other in zip(rates[harness], rates[plain], strict=True)]
    ratio = median_with_interval(ratios)
    edge_record.metric("ratio", ratios, unit="x", better="higher")
    edge_record.metric("decode_tok_s", rates[harness], unit="tok/s", better="higher")
    edge_record.metric("peer_decode_tok_s", rates[plain], unit="tok/s", better="higher")
    edge_record(
        ratio=ratio,
        peer=worker.versions,
        summary=f"{ratio.median:.3f}x (95% interval {ratio.low:.3f} to {ratio.high:.3f}, "
        f"{peer.pairs} pairs): {statistics.median(rates[harness]):.1f} against "
        f"{statistics.median(rates[plain]):.1f} tok/s",
    )
    least = 0.95 if edge_plan.dtype == "int4" else 0.97
    assert ratio.median >= least, f"The engine decodes at under {least}x of {peer.name}."


async def interleave(sides, peer):
    """Return each side's decode rates. The runs are shuffled, so that drift affects both."""
    shuffler, rates, outputs = random.Random(0), {side: [] for side in sides}, set()
    for _ in range(WARM_UP_PAIRS + peer.pairs):
        for side in shuffler.sample(sides, len(sides)):
            await asyncio.sleep(peer.settle_s)
            tokens, seconds = await side()
            outputs.add(tuple(tokens))
            rates[side].append((len(tokens) - 1) / seconds)
    assert len(outputs) == 1, f"The two sides did different work: {outputs}"
    return {side: samples[WARM_UP_PAIRS:] for side, samples in rates.items()}
