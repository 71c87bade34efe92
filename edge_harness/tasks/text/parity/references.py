"""Find and load the float32 source model, which is the reference for parity."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ....backends.exporting import checkpoint_worker
from ....config.settings import Settings
from ....errors import Unverified
from ....machine.resources import usable_cores
from ....models.checkpoint import Checkpoint
from ....models.model import Model, read_model
from ....models.tokenizer import Tokenizer
from ....planning.budget import reference_bytes
from ....routes.resolve import resolve_helper
from ....routes.route import REFERENCE
from ....sessions.scorer import Scorer
from ....worker.wire.calls import DescribeTokenizer, LoadReference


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


@asynccontextmanager
async def source_model(
    source: Model, settings: Settings, tokens: int, scored_tokens: int
) -> AsyncIterator[Scorer]:
    """Load the checkpoint in float32, with memory for `tokens`, `scored_tokens` of them scored."""
    assert isinstance(source.weights, Checkpoint)
    needed = reference_bytes(source.weights, tokens, scored_tokens)
    route, threads = resolve_helper(REFERENCE, settings), settings.threads or usable_cores()
    async with checkpoint_worker(route, "reference", source.files, needed) as (worker, folder):
        await worker.call(LoadReference(folder, threads))
        yield Scorer(f"{source.files.name} in float32", worker)
