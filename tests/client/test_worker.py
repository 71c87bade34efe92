"""Real worker processes, made to misbehave."""

import asyncio
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from edge_harness import BadInput, WorkerError
from edge_harness.planning.ledger import LEDGER

from ..support.commands import eventually, is_alive


@pytest.fixture(autouse=True)
def nothing_is_left_behind(tiny_model):
    before = set(psutil.Process().children(recursive=True))
    yield
    assert not LEDGER.reservations
    assert not list(filter(is_alive, set(psutil.Process().children(recursive=True)) - before))


async def generate(opening):
    async with opening as engine:
        return await (await engine.submit("Hello", max_tokens=8, ignore_eos=True)).finish()


async def test_a_death_at_start_is_reported_with_its_output_and_no_secret(
    inject, open_tiny, monkeypatch
):
    inject("dies_at_start")
    monkeypatch.setenv("VENDOR_API_KEY", "sk-0123456789")
    with pytest.raises(WorkerError, match=r"(?s)exited with status 1.*libnpu") as raised:
        await generate(open_tiny())

    assert "--start-timeout" not in str(raised.value)
    assert "sk-0123456789" not in str(raised.value)
    assert raised.value.exit_status == 2


@pytest.mark.parametrize(
    ("fault", "settings", "message"),
    [
        ("holds_the_gil_in_load", {"load_timeout": 0.5}, "within --load-timeout"),
        ("crashes_in_decode,has_a_child", {}, "exited with status 7"),
    ],
)
async def test_a_failure_names_its_cause(inject, open_tiny, fault, settings, message):
    inject(fault)
    with pytest.raises(WorkerError, match=message):
        await generate(open_tiny(**settings))


async def test_progress_renews_the_call_timeout(inject, open_tiny):
    inject("slow")
    async with open_tiny(call_timeout=2, max_num_batched_tokens=1) as engine:
        stream = await (await engine.submit([1] * 1020, max_tokens=1)).finish()
    assert stream.usage.ttft_s > 2


async def test_a_killed_worker_is_never_used_again(inject, open_tiny):
    inject("hangs_in_decode")
    async with open_tiny(call_timeout=0.5) as engine:
        with pytest.raises(WorkerError, match="--call-timeout"):
            await (await engine.submit("Hello", ignore_eos=True)).finish()
        assert engine.worker.is_gone
        with pytest.raises(WorkerError, match="--call-timeout"):
            await engine.submit("Hello")


async def test_a_crash_while_idle_is_raised_once(inject, open_tiny):
    inject("crashes_when_idle")
    async with open_tiny() as engine:
        await engine.worker.raise_if_lost()
        await engine.status()
        while engine.worker.is_usable:
            await asyncio.sleep(0.01)
    with pytest.raises(WorkerError, match="exited with status 7"):
        await engine.worker.raise_if_lost()
    await engine.worker.raise_if_lost()


async def test_a_worker_that_will_not_exit_is_killed_with_its_children(inject, open_tiny):
    inject("will_not_exit", "has_a_child")
    async with open_tiny(close_timeout=0.2) as engine:
        family = psutil.Process(engine.worker.pid).children()
        assert engine.worker.reservation.is_held
    assert engine.worker.is_gone
    assert family
    assert not any(map(is_alive, family))


async def test_the_token_is_in_no_argument_and_the_port_is_closed_after(open_tiny):
    earlier = {each.laddr for each in psutil.Process().net_connections()}  # From other tests.
    async with open_tiny() as engine:
        assert psutil.Process(engine.worker.pid).cmdline()[-1].endswith("__main__.py")
        ours = [each for each in psutil.Process().net_connections() if each.laddr not in earlier]
        assert [each.laddr.ip for each in ours if each.status != psutil.CONN_LISTEN] == [
            "127.0.0.1"
        ]
        assert not [each for each in ours if each.status == psutil.CONN_LISTEN]


async def test_an_address_that_cannot_be_bound_is_bad_input(open_tiny):
    with pytest.raises(BadInput, match="--worker-address"):
        await generate(open_tiny(worker_address="a" * 300))


def test_no_worker_outlives_a_killed_controller(inject, tiny_model):
    inject("holds_the_gil_in_load", "has_a_child")
    command = ["run", "--route", "ort-cpu", "--model", str(tiny_model), "--prompt", "Hello"]
    with subprocess.Popen([sys.executable, "-m", "edge_harness", *command]) as controller:
        try:
            assert eventually(Path("frozen").exists, within_s=60)
            family = psutil.Process(controller.pid).children(recursive=True)
        finally:
            controller.kill()

    assert len(family) >= 3  # The worker, its guard and its child.
    assert eventually(lambda: not any(map(is_alive, family)), within_s=30)


@pytest.mark.parametrize(("mask", "visible"), [("gpu_discrete", "-1"), ("npu", "0")])
async def test_a_masked_gpu_is_hidden_from_the_worker(open_tiny, monkeypatch, mask, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    async with open_tiny(mask=mask) as engine:
        assert psutil.Process(engine.worker.pid).environ()["CUDA_VISIBLE_DEVICES"] == visible
