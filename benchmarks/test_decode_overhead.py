"""Compare the harness's decode speed with the runtime's own loop in a single process."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pytest
from peer_calls import Timed

import edge_harness
from edge_harness.bench.ab.idling import Idler
from edge_harness.bench.ab.pairing import measure_pairs
from edge_harness.client.worker import Worker
from edge_harness.planning.ledger import LEDGER
from edge_harness.worker.wire.calls import LoadDecoder, LoadGenai

PROMPT = "Powers of two: 1, 2, 4, 8, 16, 32, 64,"
RATE = "decode_tok_s"


@dataclass(frozen=True)
class Peer:
    name: str
    script: str
    pairs: int
    tokens: int


PEERS = {
    "ort": Peer("onnxruntime-genai", "genai_peer.py", pairs=150, tokens=32),
    "torch": Peer("transformers", "transformers_peer.py", pairs=60, tokens=16),
    "vllm": Peer("vllm.LLM", "vllm_peer.py", pairs=50, tokens=16),
}


@pytest.fixture(scope="module", autouse=True)
def scattered_pages():
    """Hold the system's scattered free pages. The side that loads first would be slow on them."""
    return b"x" * min(3 << 30, psutil.virtual_memory().available // 4)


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

    outputs, idlers = set(), []

    async def side(generate, session):
        """Return a measurement. As in `ab`, the side is suspended while the other one runs."""
        idlers.append(idler := Idler([session]))
        await idler.rest()

        async def measure(_):
            idler.wake()
            tokens, seconds = await generate()
            await idler.rest()
            outputs.add(tuple(tokens))
            return {RATE: (len(tokens) - 1) / seconds}

        return measure

    async with await Worker.start(peer_route, peer.name, reservation) as worker:
        await worker.call(load)
        try:
            sides = await side(plain, worker), await side(harness, edge_engine)
            limits = {"max_pairs": peer.pairs, "max_time": math.inf, "warm_up": 3}
            pairs = await measure_pairs(*sides, {RATE: "higher"}, **limits)
        finally:
            for idler in idlers:
                idler.wake()

    assert len(outputs) == 1, f"The two sides did different work: {outputs}"
    ratios = [mine / other for mine, other in zip(pairs.b[RATE], pairs.a[RATE], strict=True)]
    edge_record.metric("ratio", ratios, unit="x", better="higher")
    edge_record.metric(RATE, pairs.b[RATE], unit="tok/s", better="higher")
    edge_record.metric(f"peer_{RATE}", pairs.a[RATE], unit="tok/s", better="higher")
    edge_record(ratio=pairs.ratio(RATE), peer=worker.versions, summary=pairs.describe(RATE))
    least = 0.95 if edge_plan.dtype == "int4" else 0.97
    assert pairs.ratio(RATE).value >= least, f"The engine decodes at under {least}x of {peer.name}."
