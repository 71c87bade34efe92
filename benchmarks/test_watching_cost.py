"""Measure the CPU time that the gate's polling uses."""

import subprocess
import sys
import time
from dataclasses import replace

import pytest

from edge_harness.gate.gate import Gate

WATCH_S, MAX_CORES = 20, 0.01
# A metrics page as large as vLLM's, which is mostly histograms.
PAGE = "vllm:num_requests_running 0\nvllm:generation_tokens_total 0\n" + "".join(
    f'vllm:inter_token_latency_seconds_bucket{{engine="0",le="{edge}",model_name="m"}} 0.0\n'
    for edge in range(800)
)
SERVE = """
import http.server as http
server = http.HTTPServer(("127.0.0.1", 0), http.SimpleHTTPRequestHandler)
print(server.server_port, flush=True)
server.serve_forever()
"""


@pytest.fixture
def metrics_url(tmp_path):
    (tmp_path / "metrics").write_text(PAGE)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", SERVE], cwd=tmp_path, **pipes) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


@pytest.mark.peers
@pytest.mark.edge_benchmark
@pytest.mark.parametrize("machine", ["quiet", "busy"])
def test_watching_cost(edge_settings, edge_record, metrics_url, machine):
    """On a busy machine, each sample also finds the processes that cause the load."""
    limit = {"quiet": 100_000, "busy": -100_000}[machine]
    settings = replace(edge_settings, metrics_url=metrics_url, max_foreign_cpu=limit)
    with Gate.start(settings) as gate:
        cpu_s, began = time.process_time(), time.perf_counter()
        time.sleep(WATCH_S + settings.poll / 2)
        share = (time.process_time() - cpu_s) / (time.perf_counter() - began)

    edge_record.metric("share_of_a_core", [share], unit="cores", better="lower")
    watched = ", ".join(gate.signals)
    edge_record(summary=f"{machine}: {share:.2%} of a core for {watched} every {settings.poll:g} s")
    assert {"server", "cpu"} <= gate.signals.keys()
    assert share < MAX_CORES, "The gate uses 1% of a core or more."
