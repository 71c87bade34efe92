"""Real workers, with the pools and the turns that they hold."""

import asyncio
from dataclasses import replace

import pytest

from edge_harness import Refused
from edge_harness.client import memory
from edge_harness.planning.device_lock import DeviceLocks
from edge_harness.planning.ledger import LEDGER
from edge_harness.planning.planner import choose_plan, make_plan
from edge_harness.routes.resolve import resolve_named
from edge_harness.routes.table import load_config
from edge_harness.sessions.text import load_engine
from edge_harness.tasks.text.memory import fill_and_close
from edge_harness.worker.wire.device import Device

from ..support.hosts import GIB, Host, meminfo


async def test_a_worker_waits_for_the_device_lock_and_keeps_it_until_it_exits(open_tiny):
    give_back = await DeviceLocks().take("cpu", 0)
    with pytest.raises(Refused, match="--load-timeout"):
        async with open_tiny(load_timeout=0.01):
            pass
    assert not LEDGER.reservations

    asyncio.get_running_loop().call_later(0.2, give_back)
    async with open_tiny() as engine:
        assert engine.worker.reservation.reported["host_ram"] > 0
        with pytest.raises(Refused, match="--load-timeout"):
            await DeviceLocks().take("cpu", 0)
    assert not DeviceLocks().wait_if_busy("cpu", 0)


async def test_a_run_waits_for_memory_that_another_run_holds(tiny_model, monkeypatch, tmp_path):
    host = Host(monkeypatch, tmp_path / "root").files({"proc/meminfo": meminfo(16, 0)})
    config = load_config({"route": "ort-cpu", "model": tiny_model})
    give_back = await DeviceLocks().take("cpu", 0)
    assert not choose_plan(config, to_run=False).admitted

    def finish(_):
        host.files({"proc/meminfo": meminfo(16, 8)})
        give_back()

    monkeypatch.setattr("edge_harness.planning.device_lock.time.sleep", finish)
    assert choose_plan(config).admitted


@pytest.mark.parametrize(("vram", "overruns"), [(None, 0), (1 << 20, 0), (4 * GIB, 1)])
async def test_a_gpus_peak_is_measured_on_the_gpu_or_unknown(
    tiny_model, monkeypatch, tmp_path, vram, overruns
):
    route = resolve_named(load_config({"model": tiny_model, "max_model_len": 64}), "ort-cpu")
    Host(monkeypatch, tmp_path / "root").nvml("580.95", ("RTX 4090", (8, 9), 8 * GIB, 8 * GIB))
    monkeypatch.setattr(memory, "vram_of", lambda pids: vram)
    plan = make_plan(replace(route, device=Device("gpu_discrete")))
    async with await load_engine(plan) as engine:
        assert set(engine.worker.reservation.pools) == {"vram:0", "host_ram"}
        seen = await fill_and_close(engine)

    assert (seen.peak_bytes, len(seen.overruns)) == (vram, overruns)
