"""The cost of moving a tensor to a worker and back, against the plain ways to move bytes."""

import socket
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from echo_worker import EchoBytes, receive_joined

from edge_harness.bench.ab.pairing import measure_pairs
from edge_harness.client.tensor_link import TensorLink
from edge_harness.client.worker import Worker
from edge_harness.machine.hardware import HOST_RAM
from edge_harness.planning.ledger import LEDGER

PAIRS = 40
# The size each way, the calls in a measurement, the baseline, and the maximum ratio to its time.
CASES = {
    "4KiB": (4 << 10, 300, "bare socket echo", 4),
    "1MiB": (1 << 20, 30, "joined bytes over a socket", 1 / 10),
    "64MiB": (64 << 20, 3, "memcpy", 4),
}


@pytest.fixture
def echo_route(edge_route):
    if not edge_route.uses_cpu_provider or edge_route.python.is_foreign:
        pytest.skip("The link is the same on every route, so it is measured on the CPU's.")
    return replace(edge_route, worker_script=Path(__file__).with_name("echo_worker.py"))


@pytest.mark.peers
@pytest.mark.edge_benchmark
@pytest.mark.parametrize("size", CASES)
async def test_transport(echo_route, edge_record, size):
    count, calls, baseline, most = CASES[size]
    tensor = np.random.default_rng(0).random(count // 4, np.float32)
    inputs, out = {"x": tensor}, {"x": np.zeros_like(tensor)}
    reservation = LEDGER.reserve("The echo", {HOST_RAM: 4 * count}, None)
    async with await Worker.start(echo_route, "echo", reservation) as worker:
        link = await TensorLink.open(worker)
        try:
            await link.share(count, count)
            with ExitStack() as sockets:
                plain = await make_baseline(baseline, tensor, worker, sockets)
                ours = await time_in_pairs(plain, lambda: link.run(inputs, out), calls)
                allocating = await time_in_pairs(plain, lambda: link.run(inputs), calls)
            transport = link.transport
        finally:
            await link.close()

    assert np.array_equal(out["x"], tensor)
    seconds = {"ours": ours.b, "ours_allocating": allocating.b, "baseline": ours.a}
    for side, samples in seconds.items():
        edge_record.metric(f"{side}_s", samples["time_s"], unit="s", better="lower")
    edge_record(
        ratio=ours.ratio("time_s"),
        ratio_allocating=allocating.ratio("time_s"),
        summary=f"{size} through {transport}, against {baseline}: {ours.describe('time_s')}; "
        f"{allocating.ratio('time_s').value:.3g}x into new arrays",
    )
    assert ours.ratio("time_s").value <= most, f"The transfer takes over {most:g}x as long."


async def make_baseline(name, tensor, worker, sockets):
    if name == "memcpy":
        target = np.ones_like(tensor)
        return lambda: np.copyto(target, tensor)
    framed, size = name != "bare socket echo", tensor.nbytes
    with socket.create_server(("127.0.0.1", 0)) as server:
        await worker.call(EchoBytes(server.getsockname()[1], size, framed))
        connection = sockets.enter_context(server.accept()[0])
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    payload = tensor.tobytes()

    def bare():
        connection.sendall(payload)
        receive_joined(connection, size)

    def joined():
        connection.sendall(size.to_bytes(8, "little") + tensor.tobytes())
        receive_joined(connection, 8)
        np.frombuffer(receive_joined(connection, size), tensor.dtype)

    return joined if framed else bare


async def time_in_pairs(a, b, calls):
    """Time two functions in pairs. One measurement is the median time of several calls."""

    async def measure(function, _):
        stamps = [time.perf_counter()]
        for _ in range(calls):
            function()
            stamps.append(time.perf_counter())
        return {"time_s": float(np.median(np.diff(stamps)))}

    sides = partial(measure, a), partial(measure, b)
    return await measure_pairs(*sides, {"time_s": "lower"}, max_pairs=PAIRS)
