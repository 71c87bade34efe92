"""A reference model in its own worker. Parity compares an engine's tokens with this model."""

from dataclasses import dataclass

from ..client.worker import Worker
from ..worker.wire.calls import Generate, Score, Scores, ScoreSome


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
