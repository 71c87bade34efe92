import asyncio
import sys

import pytest

from edge_harness import Refused
from edge_harness.config.cache import CACHE_VARIABLE
from edge_harness.planning.device_lock import DeviceLocks

from ..support.commands import python

TAKE = (
    "import asyncio, sys; from edge_harness.planning.device_lock import DEVICE_LOCKS; "
    "asyncio.run(DEVICE_LOCKS.take('cpu', 0)); print('mine', flush=True); "
)


async def test_a_second_run_waits_says_so_and_goes_on_when_the_first_is_done(caplog):
    first = DeviceLocks()
    one, other = await first.take("cpu", 0), await first.take("cpu", 0)
    second = asyncio.create_task(DeviceLocks().take("cpu", 10))
    one()
    await asyncio.sleep(0.15)
    assert not second.done()
    assert "Waiting for another edge-harness run (pid" in caplog.text
    other()
    (await second)()


async def test_the_wait_is_bounded_and_other_devices_and_caches_are_free(monkeypatch, tmp_path):
    give_back = await DeviceLocks().take("gpu_discrete:0", 0)
    with pytest.raises(Refused, match="--load-timeout"):
        await DeviceLocks().take("gpu_discrete:0", 0)
    (await DeviceLocks().take("gpu_discrete:1", 0))()
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "another"))
    (await DeviceLocks().take("gpu_discrete:0", 0))()
    give_back()


async def test_two_runs_that_want_each_others_devices_both_finish():
    async def run(turns, held, wanted):
        (await turns.take(wanted, 5))()
        held()

    one, other = DeviceLocks(), DeviceLocks()
    cpu, npu = await one.take("cpu", 0), await other.take("npu", 0)
    await asyncio.gather(run(one, cpu, "npu"), run(other, npu, "cpu"))
    assert not DeviceLocks().wait_if_busy("cpu", 0)


async def test_a_run_inside_another_shares_its_device_lock():
    give_back = await DeviceLocks().take("cpu", 0)
    assert python("-c", TAKE).stdout == "mine\n"
    give_back()


async def test_a_killed_run_frees_the_device():
    run = await asyncio.create_subprocess_exec(
        sys.executable, "-c", TAKE + "sys.stdin.read()", stdin=-1, stdout=-1
    )
    await run.stdout.readline()
    with pytest.raises(Refused, match=f"pid {run.pid}"):
        DeviceLocks().wait_if_busy("cpu", 0)
    run.kill()
    await run.wait()
    assert not DeviceLocks().wait_if_busy("cpu", 0)
