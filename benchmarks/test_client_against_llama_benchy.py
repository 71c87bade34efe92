"""Compare the streaming client with llama-benchy's, on a server of known speed."""

import asyncio
import functools
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from edge_harness import open_engine
from edge_harness.bench.ab.pairing import measure_pairs
from edge_harness.config.cache import cache_folder

PEER = "llama-benchy==0.4.0"
TRUE_TOK_S = 50
TOKENS = 128
FEW_TOKENS = 8
PAIRS = 3
SERVER = Path(__file__).parents[1] / "tests" / "support" / "fake_server.py"
# Runs llama-benchy and times only the requests, without the imports and the warm-up.
TIMED_PEER = """
import sys, time
from llama_benchy.__main__ import main
from llama_benchy.client import LLMClient
generate, clock = LLMClient.run_generation, []
async def timed(*arguments, **keywords):
    clock.append(time.process_time())
    result = await generate(*arguments, **keywords)
    clock.append(time.process_time())
    return result
LLMClient.run_generation = timed
main()
print(clock[-1] - clock[0])
"""


@pytest.fixture(scope="module")
def peer_python():
    folder = cache_folder() / "peers" / PEER.replace("==", "-")
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", PEER], check=True)
        (folder / "ready").touch()
    return python


@pytest.fixture
def run_peer(peer_python, tmp_path):
    """Run llama-benchy offline, with its book served on loopback and its tokenizer in a file."""
    tokenizer = Tokenizer(models.WordLevel({"word": 0}, unk_token="word"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "book.txt").write_text("word " * 2000)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    home = dict.fromkeys(("HOME", "USERPROFILE"), str(tmp_path))
    variables = os.environ | home | {"HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}

    def run(url, concurrency, tokens):
        options = (
            f"--base-url {url}/v1 --model fake/model --pp 16 --tg {tokens} --runs 1 --no-warmup "
            f"--concurrency {concurrency} --no-adapt-prompt --skip-coherence --latency-mode none "
            f"--book-url http://127.0.0.1:{library.server_port}/book.txt "
            "--tokenizer tokenizer.json --format json --save-result result.json"
        )
        command = [peer_python, "-c", TIMED_PEER, *options.split()]
        output = subprocess.check_output(command, cwd=tmp_path, env=variables, timeout=120)
        (cell,) = json.loads((tmp_path / "result.json").read_text())["benchmarks"]
        return cell["tg_req_throughput"]["values"], float(output.split()[-1])

    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as library:
        threading.Thread(target=library.serve_forever, daemon=True).start()
        yield run
        library.shutdown()


@contextmanager
def server_process(**traits):
    command = [sys.executable, SERVER, json.dumps({"tok_s": TRUE_TOK_S, **traits})]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as server:
        yield server.stdout.readline().strip()


async def run_harness(url, concurrency, tokens):
    async with open_engine(url=url) as engine:
        prompt = engine.tokenizer.encode("word " * 16)
        started_s = time.process_time()
        streams = [await engine.submit(prompt, max_tokens=tokens) for _ in range(concurrency)]
        await asyncio.gather(*(stream.finish() for stream in streams))
        rates = [stream.usage.decode_tok_s for stream in streams]
        return rates, time.process_time() - started_s


STREAMS = {
    "plain": {"gives_ids": True},
    "4-tokens-a-chunk": {"chunk_tokens": 4},
    "empty-text": {"gives_ids": True, "faults": ["empty_text"]},
}


@pytest.mark.peers
@pytest.mark.edge_benchmark
@pytest.mark.skipif(not SERVER.exists(), reason="The fake server needs a source checkout.")
@pytest.mark.parametrize("concurrency", [1, 64])
@pytest.mark.parametrize("stream", STREAMS)
async def test_client_against_llama_benchy(run_peer, edge_record, stream, concurrency):
    rates = {"ours": [], "peer": []}

    def summarise(side, seen, cpu_s):
        rates[side] += seen
        return {"cpu_us": 1e6 * cpu_s / (concurrency * TOKENS)}

    async def peer(_):
        return summarise("peer", *run_peer(url, concurrency, TOKENS))

    async def ours(_):
        return summarise("ours", *await run_harness(url, concurrency, TOKENS))

    with server_process(**STREAMS[stream]) as url:
        await run_harness(url, 1, FEW_TOKENS)
        count = PAIRS if stream == "plain" else 1
        pairs = await measure_pairs(peer, ours, {"cpu_us": "lower"}, max_pairs=count, warm_up=0)

    cpu_us = {"ours": pairs.b["cpu_us"], "peer": pairs.a["cpu_us"]}
    rate = {side: statistics.median(values) for side, values in rates.items()}
    for side in rates:
        edge_record.metric(f"{side}_decode_tok_s", rates[side], unit="tok/s", better="higher")
        edge_record.metric(f"{side}_cpu_us_per_token", cpu_us[side], unit="us", better="lower")
    edge_record(
        summary=f"{stream} x {concurrency}: {rate['ours']:.2f} tok/s of a true {TRUE_TOK_S}, "
        f"llama-benchy {rate['peer']:.2f}; CPU per token {pairs.describe('cpu_us')}"
    )
    assert rate["ours"] == pytest.approx(TRUE_TOK_S, rel=0.01)
    if stream == "plain":
        assert pairs.ratio("cpu_us").value <= 0.5, "The client takes over half of the peer's CPU."
