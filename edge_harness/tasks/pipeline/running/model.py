"""A loaded pipeline, as the `edge_model` fixture gives it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack
from typing import Any

from ....errors import BadInput, Refused, WorkerError
from ....planning.ledger import LEDGER
from ....worker.wire.tensors import Tensors
from ..planning import PipelinePlan
from .request import PipelineRequest
from .stages import Stage

log = logging.getLogger(__name__)


class Pipeline:
    """The stages' models, loaded side by side. It works on one request at a time."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        self._latest: PipelineRequest | None = None
        self._whole_answers, self._starting = asyncio.Lock(), asyncio.Lock()

    @property
    def is_usable(self) -> bool:
        return all(stage.is_usable for stage in self.stages)

    async def __call__(self, value: Any) -> Any:
        """Return the last stage's whole output, or None. A cancel stops all stages."""
        async with self._whole_answers:
            return (await (await self.submit(value)).finish()).traces[-1].output

    async def stream(self, value: Any) -> AsyncIterator[Any]:
        """Yield the last stage's output in pieces, such as each sentence's audio."""
        async with await self.submit(value) as request:
            async for piece in request:
                yield piece

    async def submit(self, value: Any) -> PipelineRequest:
        """Start a request on a picture, a text or audio. This ends an unfinished earlier one."""
        with self.stages[0].named_in_errors():
            sample = self.stages[0].to_sample(value)
        return await self.start(sample)

    async def start(self, sample: Tensors, at_length: bool = False) -> PipelineRequest:
        async with self._starting:
            if (earlier := self._latest) and not earlier.has_ended:
                await earlier.cancel()
                earlier.error = BadInput("A later request ended this stream. Read one at a time.")
            if not any(stage.is_usable for stage in self.stages):
                raise WorkerError("The pipeline has been shut down.")
            await self._check_each(lambda stage: stage.raise_if_gone())
            self._latest = PipelineRequest(self.stages, sample, self._close_stages, at_length)
            return self._latest

    async def load(self, plan: PipelinePlan) -> None:
        """Load all stages, or raise and leave none of them loaded."""
        if not plan.admitted:
            raise Refused(*plan.refusals)
        await self.close()
        prepared: set[Stage] = set()
        while crowded := await self._load_together(plan, prepared):
            # An export needs more memory than its model, and is cached. So make it alone.
            log.info(
                'Stage "%s" is first loaded alone, to leave room for its export.', crowded.name
            )
            crowded.forget_failed_load()
            with crowded.named_in_errors():
                await crowded.load()
            await crowded.case.close()
            prepared.add(crowded)

    async def raise_if_lost(self) -> None:
        """If a stage died while it was idle, shut the others down and raise WorkerError."""
        await self._check_each(lambda stage: stage.case.raise_if_lost())

    async def close(self) -> None:
        if self._latest:
            await self._latest.stop()
            self._latest = None
        await self._close_stages()

    async def _check_each(self, check: Callable[[Stage], Awaitable[None]]) -> None:
        for stage in self.stages:
            try:
                with stage.named_in_errors():
                    await check(stage)
            except WorkerError:
                await self.close()
                raise

    async def _close_stages(self) -> None:
        async with AsyncExitStack() as closing:
            for stage in self.stages:
                closing.push_async_callback(stage.case.close)

    async def _load_together(self, plan: PipelinePlan, prepared: set[Stage]) -> Stage | None:
        """Return None, or a stage that found no room and has not been loaded alone yet."""
        limit = plan.route.settings.memory_limit
        async with AsyncExitStack() as undo:
            undo.push_async_callback(self._close_stages)
            with ExitStack() as reserved:
                # Reserve for all stages before any loads. Each worker then takes over its share.
                shares = []
                for each in plan.stages:
                    shares.append(LEDGER.reserve(f'Stage "{each.name}"', each.needs, limit))
                    reserved.callback(shares[-1].release)
                for stage, share in zip(self.stages, shares, strict=True):
                    share.release()
                    try:
                        with stage.named_in_errors():
                            await stage.load()
                    except Refused as refused:
                        if refused.code != "budget_exceeds_device" or stage in prepared:
                            raise
                        return stage
            undo.pop_all()
        return None
