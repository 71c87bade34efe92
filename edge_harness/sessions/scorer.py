"""A reference model in its own worker. Parity compares an engine's tokens with this model."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..client.worker import Worker
from ..worker.wire.calls import Generate, Score, Scores, ScoreSome, WriteLogits
from .distribution import TOP_TOKENS, Distribution


@dataclass(frozen=True)
class Scorer:
    name: str
    worker: Worker

    async def generate(self, prompt: list[int], count: int) -> list[int]:
        return await self.worker.call(Generate(prompt, count))

    async def score(self, prompt: list[int], tokens: list[int]) -> Scores:
        return await self.worker.call(Score(prompt, tokens))

    async def score_some(self, sequence: list[int], positions: list[int]) -> Scores:
        return await self.worker.call(ScoreSome(sequence, positions))

    async def distributions(self, tokens: list[int], start: int) -> list[Distribution]:
        return await read_distributions(self.worker, tokens, start)


async def read_distributions(worker: Worker, tokens: list[int], start: int) -> list[Distribution]:
    """Return the predictions of `tokens[start:]`. Whole logits are too large for the link."""
    with tempfile.TemporaryDirectory("-edge-harness", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "logits")
        call = WriteLogits(tokens, start, worker.route.python.path_to(path), TOP_TOKENS)
        if (top := await worker.call(call)) is not None:
            return [Distribution.of_top(dict(row)) for row in top]
        logits = np.fromfile(path, "<f4").reshape(len(tokens) - start, -1)
    return [Distribution(row) for row in logits]
