"""Write a quantised model's own weights as a checkpoint, on the host that runs the reference."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from .....backends.exporting import fetch_checkpoint
from .....backends.on_laptop import LaptopWorker
from .....backends.threads import in_daemon_thread
from .....client.worker import Worker
from .....config.cache import cache_folder
from .....machine import laptop
from .....models.dequantised.checkpoint import WEIGHTS_FILE, TensorCheck, write_dequantised
from .....models.dequantised.tensors import CannotMap
from .....models.gguf.weights import GgufWeights
from .....models.laptop_repo import for_laptop
from .....models.model import Model

Dequantised = tuple[str, TensorCheck, dict[str, int]]
"""The folder as the reference's worker names it, and the results of `write_dequantised`."""


@asynccontextmanager
async def dequantised_checkpoint(
    model: Model, source: Model, reference: Worker | LaptopWorker
) -> AsyncIterator[Dequantised]:
    if isinstance(reference, LaptopWorker):
        yield await _on_laptop(model, reference)
        return
    originals = await fetch_checkpoint(source.files)
    cache_folder().mkdir(parents=True, exist_ok=True)  # The system's temporary folder may be RAM.
    with tempfile.TemporaryDirectory(
        "-dequantised", dir=cache_folder(), ignore_cleanup_errors=True
    ) as name:
        folder = Path(name)
        reference.remove_after_exit(folder / WEIGHTS_FILE)
        writing = in_daemon_thread(lambda: write_dequantised(model, source, originals, folder))
        yield reference.route.python.path_to(folder), *await asyncio.wrap_future(writing)


async def _on_laptop(model: Model, reference: LaptopWorker) -> Dequantised:
    gguf = model.weight_files() if isinstance(model.weights, GgufWeights) else None
    written = await laptop.ask_async(
        "dequantise", number=reference.number, model=for_laptop(model.files), gguf=gguf
    )
    if "cannot_map" in written:
        raise CannotMap(written["cannot_map"])
    return written["folder"], TensorCheck(**written["tensors"]), written["blocks"]
