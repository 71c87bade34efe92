"""The event loop of the workers that the laptop runs for one board."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any, Self, TypeVar

from ..agent.link import start_thread

T = TypeVar("T")


class WorkLoop:
    """An event loop in its own thread. Closing it cancels its work and stops its workers."""

    def __enter__(self) -> Self:
        self._stacks: list[AsyncExitStack] = []
        self._started: Future[asyncio.AbstractEventLoop] = Future()
        self._closing = asyncio.Event()
        self._thread = start_thread(asyncio.run, self._serve())
        self._loop = self._started.result()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def enter(self, context: AbstractAsyncContextManager[T]) -> tuple[T, AsyncExitStack]:
        """Enter the context. It stays open until the returned stack or this loop is closed."""
        self._stacks.append(stack := AsyncExitStack())
        return self.run(stack.enter_async_context(context)), stack

    async def _serve(self) -> None:
        self._started.set_result(asyncio.get_running_loop())
        await self._closing.wait()
        for stack in self._stacks:
            await stack.aclose()
