"""Under --ssh, the board's stand-in for a reference worker that runs on the laptop."""

import base64
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

import msgspec
import numpy as np

from ..machine import laptop
from ..models.files import ModelFiles
from ..models.laptop_repo import for_laptop
from ..routes.resolve import ResolvedRoute
from ..worker.wire.calls import Call
from ..worker.wire.tensors import Tensors

T = TypeVar("T")


@dataclass(frozen=True)
class LaptopWorker:
    """The members of `Worker` that a text model's reference uses."""

    route: ResolvedRoute
    number: int
    versions: dict[str, str]

    async def call(self, call: Call[T]) -> T:
        reply = await laptop.ask_async(
            "call_reference", number=self.number, op=call.op, fields=call
        )
        result: T = msgspec.convert(reply, call.reply_type)
        return result


@asynccontextmanager
async def reference_on_laptop(
    route: ResolvedRoute, files: ModelFiles, needed_bytes: int
) -> AsyncIterator[tuple[LaptopWorker, str]]:
    """Yield the worker, and what to give it as the checkpoint's folder."""
    opened = await laptop.ask_async(
        "open_reference", checkpoint=for_laptop(files), needed_bytes=needed_bytes
    )
    try:
        yield LaptopWorker(route, opened["number"], opened["versions"]), opened["folder"]
    finally:
        await close_on_laptop(opened["number"])


async def close_on_laptop(number: int) -> None:
    with suppress(laptop.LaptopGone):  # The laptop then stops its workers itself.
        await laptop.ask_async("close", number=number)


def encode_tensors(tensors: Tensors) -> str:
    np.savez(file := io.BytesIO(), allow_pickle=False, **tensors)
    return base64.b64encode(file.getvalue()).decode()


def decode_tensors(text: str) -> Tensors:
    with np.load(io.BytesIO(base64.b64decode(text))) as tensors:
        return dict(tensors)
