"""The llama.cpp backend's decode speed against llama-bench, and its budget against its peak.

Give the GGUF files as --edge-model. llama-bench must be in llama-server's folder.
"""

import asyncio
import json
from dataclasses import replace
from pathlib import Path
from subprocess import run

import pytest

from edge_harness.bench.ab.pairing import measure_pairs
from edge_harness.planning.planner import make_plan
from edge_harness.sessions.text import load_engine
from edge_harness.tasks.text.memory import fill_and_close

pytestmark = [pytest.mark.peers, pytest.mark.edge_benchmark]

RATE, TOKENS, MAX_TIME_S = "decode_tok_s", 32, 70
LEAST_DECODE_RATIO, MAX_BUDGET_RATIO = 0.97, 1.15
# llama-bench's defaults differ from the server's options, so only "same" isolates the overhead.
PEER_OPTIONS = {"defaults": (), "same": ("--flash-attn", "1", "--mmap", "0")}


@pytest.fixture(autouse=True)
def only_on_llamacpp_cpu(edge_route):
    if edge_route.name != "llamacpp-cpu":
        pytest.skip("The comparison is defined for llamacpp-cpu.")


@pytest.mark.parametrize("peer", PEER_OPTIONS)
async def test_decode_against_llama_bench(edge_route, edge_plan, edge_engine, edge_record, peer):
    files = edge_plan.model.files
    command = [Path(edge_route.program).with_name("llama-bench"), "--output", "json"]
    command += ["--model", files.path(files.weight_files()[0]), "--n-gpu-layers", "0"]
    command += ["--threads", str(edge_plan.workload.threads), "--repetitions", "1"]
    command += ["--n-prompt", "0", "--n-gen", str(TOKENS), *PEER_OPTIONS[peer]]
    prompt = edge_engine.tokenizer.encode("One")  # llama-bench starts from an empty context.

    async def llama_bench(_):
        # Linux shares busy cores between sessions, and the server has a session of its own.
        options = {"capture_output": True, "check": True, "start_new_session": True}
        done = await asyncio.to_thread(run, command, **options)
        return {RATE: json.loads(done.stdout)[0]["avg_ts"]}

    async def harness(_):
        stream = await edge_engine.submit(prompt, max_tokens=TOKENS + 1, ignore_eos=True)
        events = (await stream.finish()).events
        assert len(events) == TOKENS + 1
        # Use arrival times, so that sampling, HTTP and the client's own work are included.
        return {RATE: TOKENS / (events[-1].received_s - events[0].received_s)}

    pairs = await measure_pairs(
        llama_bench, harness, {RATE: "higher"}, max_time=MAX_TIME_S, warm_up=1, settle_s=0.25
    )
    ratio = pairs.ratio(RATE)
    edge_record.metric(RATE, pairs.b[RATE], unit="tok/s", better="higher")
    edge_record.metric("peer_decode_tok_s", pairs.a[RATE], unit="tok/s", better="higher")
    edge_record(ratio=ratio, summary=pairs.describe(RATE))
    assert ratio.value >= LEAST_DECODE_RATIO


@pytest.mark.parametrize(("context", "sequences"), [(512, 1), (2048, 2)])
async def test_budget_against_peak(edge_route, edge_record, context, sequences):
    settings = replace(edge_route.settings, max_model_len=context, max_num_seqs=sequences)
    async with await load_engine(make_plan(replace(edge_route, settings=settings))) as engine:
        seen = await fill_and_close(engine)
    ratio = seen.budget_bytes / seen.peak_bytes
    edge_record.metric("ratio", [ratio], unit="x", better="lower")
    edge_record(seen, summary=f"{seen}, {ratio:.3f}x")
    assert seen.context_tokens == context
    assert 1 <= ratio <= MAX_BUDGET_RATIO
