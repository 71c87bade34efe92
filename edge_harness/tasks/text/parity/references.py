"""Find and load the float32 source model, which is the reference for parity."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from ....backends.exporting import checkpoint_worker
from ....config.settings import Settings
from ....errors import Unverified
from ....machine import laptop
from ....machine.hardware import HOST_RAM
from ....machine.resources import usable_cores
from ....models.checkpoint import Checkpoint
from ....models.model import Model, read_model
from ....models.tokenizer import Tokenizer
from ....planning.budget import reference_bytes
from ....planning.ledger import LEDGER
from ....routes.resolve import resolve_helper
from ....routes.route import REFERENCE
from ....sessions.scorer import Scorer
from ....worker.wire.calls import DescribeTokenizer, LoadReference, RoundActivations

log = logging.getLogger(__name__)


def read_source(reference: str | None, model: Model | None) -> Model:
    """Return --reference, or else the model. Raise Unverified if that cannot be the source."""
    source = model if model and not reference else read_model(str(reference))
    name = source.files.name
    if not source.is_source:
        raise Unverified(f"{name} is not an unquantised checkpoint, so the source is unknown.")
    if model and source.architecture.vocabulary != model.architecture.vocabulary:
        raise Unverified(f"{name} has a different vocabulary, so it is not this model's source.")
    return source


async def tokenizer_in_transformers(source: Model, settings: Settings) -> Tokenizer:
    """Return the source's tokenizer as transformers builds it."""
    route, files = resolve_helper(REFERENCE, settings), source.files
    async with checkpoint_worker(route, "reference", files, REFERENCE.runtime_reserve) as (
        worker,
        folder,
    ):
        return Tokenizer(files, await worker.call(DescribeTokenizer(folder)))


@dataclass(frozen=True)
class SourceScorer(Scorer):
    """The source model's architecture in transformers, in float32."""

    threads: int
    layer_by_layer: bool

    async def load(self, folder: str) -> None:
        """Load a checkpoint of this architecture, in place of the one that is loaded."""
        await self.worker.call(LoadReference(folder, self.threads, self.layer_by_layer))

    async def round_activations(self, blocks: dict[str, int]) -> None:
        await self.worker.call(RoundActivations(blocks))


@asynccontextmanager
async def source_model(
    source: Model, settings: Settings, tokens: int, scored_tokens: int
) -> AsyncIterator[SourceScorer]:
    """Load the checkpoint in float32, with memory for `tokens`, `scored_tokens` of them scored.

    If the whole model does not fit in memory, each pass reads it from disk, layer by layer.
    """
    assert isinstance(source.weights, Checkpoint)
    name, needed = source.files.name, reference_bytes(source.weights, tokens, scored_tokens)
    if laptop.is_attached():
        free = await laptop.ask_async("free_memory")
    else:
        free = LEDGER.free(HOST_RAM, settings.memory_limit)
    if layer_by_layer := free is not None and needed > free:
        needed = reference_bytes(source.weights, tokens, scored_tokens, layer_by_layer)
    route, threads = resolve_helper(REFERENCE, settings), settings.threads or usable_cores()
    async with checkpoint_worker(route, "reference", source.files, needed) as (worker, folder):
        if layer_by_layer:
            log.info("%s does not fit in memory in float32, so it runs layer by layer.", name)
        scorer = SourceScorer(f"{name} in float32", worker, threads, layer_by_layer)
        await scorer.load(folder)
        yield scorer
