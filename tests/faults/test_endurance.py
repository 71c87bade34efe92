import asyncio
import random

import psutil

from ..support.commands import eventually


async def test_a_thousand_requests_leak_nothing(open_tiny):
    chance = random.Random(0)

    async def request(engine):
        prompt = [chance.randrange(256) for _ in range(chance.randint(1, 48))]
        cancel_at = chance.randrange(8) if chance.random() < 1 / 3 else None
        async with await engine.submit(prompt, max_tokens=16, ignore_eos=True) as stream:
            if cancel_at != 0:
                async for event in stream:
                    if event.index + 1 == cancel_at:
                        break
        assert len(stream.events) == (16 if cancel_at is None else cancel_at)

    async with open_tiny(max_num_seqs=2, max_num_batched_tokens=16, threads=1) as engine:
        worker, ours, held = psutil.Process(engine.worker.pid), psutil.Process(), []
        for requests in (100, 900):
            for _ in range(requests // 4):
                await asyncio.gather(*(request(engine) for _ in range(4)))
            held.append((worker.memory_info().rss, worker.num_fds(), ours.num_fds()))
        status = await engine.status()
        (early_bytes, early_descriptors, our_descriptors), (late_bytes, late_descriptors, _) = held
        # The thread that samples the worker's memory opens files for a moment.
        assert eventually(lambda: ours.num_fds() <= our_descriptors, within_s=30)

    assert late_bytes <= 1.05 * early_bytes
    assert late_descriptors == early_descriptors
    assert (status.running, status.waiting, status.free_slots) == ({}, [], 2)
