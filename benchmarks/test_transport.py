"""The cost of moving a tensor to a worker and back, against the plain ways to move bytes."""

import random
import socket
import statistics
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from echo_worker import EchoBytes, receive_joined

from edge_harness.client.tensor_link import TensorLink
from edge_harness.client.worker import Worker
from edge_harness.machine.hardware import HOST_RAM
from edge_harness.planning.ledger import LEDGER
from edge_harness.results.compare.statistics import median_with_interval

ROUNDS = 40
# The size each way, the calls in a round, the baseline, and the maximum ratio to its time.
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
                sides = {
                    "ours": lambda: link.run(inputs, out),
                    "ours_allocating": lambda: link.run(inputs),
                    "baseline": await make_baseline(baseline, tensor, worker, sockets),
                }
                seconds = interleave(sides, calls)
            transport = link.transport
        finally:
            await link.close()

    assert np.array_equal(out["x"], tensor)
    ratio, allocating = (
        median_with_interval(
            [a / b for a, b in zip(seconds[side], seconds["baseline"], strict=True)]
        )
        for side in ("ours", "ours_allocating")
    )
    for side, samples in seconds.items():
        edge_record.metric(f"{side}_s", samples, unit="s", better="lower")
    link_us, base_us = (statistics.median(seconds[side]) * 1e6 for side in ("ours", "baseline"))
    edge_record(
        ratio=ratio,
        ratio_allocating=allocating,
        summary=f"{size} through {transport}: {ratio.median:.3g}x the time of {baseline} "
        f"({ratio.low:.3g} to {ratio.high:.3g}), {link_us:,.0f} against {base_us:,.0f} us; "
        f"{allocating.median:.3g}x into new arrays",
    )
    assert ratio.median <= most, f"The transfer takes over {most:g}x the baseline's time."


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


def interleave(sides, calls):
    """Return each side's median time per round. The order is shuffled, so drift affects all."""
    shuffler, seconds = random.Random(0), {name: [] for name in sides}
    for _ in range(1 + ROUNDS):
        for name in shuffler.sample(list(sides), len(sides)):
            stamps = [time.perf_counter()]
            for _ in range(calls):
                sides[name]()
                stamps.append(time.perf_counter())
            seconds[name].append(float(np.median(np.diff(stamps))))
    return {name: samples[1:] for name, samples in seconds.items()}
