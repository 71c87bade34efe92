"""A text session on a worker process."""

import itertools
import time
import weakref
from typing import Self

from ..client.memory import MemoryUse
from ..client.worker import Worker
from ..errors import BadInput, Unverified, WorkerError
from ..models.model import open_files
from ..models.tokenizer import Prompt, TextStream, Tokenizer
from ..planning.plan import Plan
from ..planning.target import reserve
from ..worker.wire.calls import Cancel, GetStatus, SchedulerStatus, Submit
from ..worker.wire.messages import Chunk
from ..worker.wire.protocol import ProtocolError
from .activity import Activity
from .distribution import Distribution
from .loading import Loading
from .scorer import read_distributions
from .text import Sampling, TextEngine
from .worker_stream import WorkerStream


class WorkerEngine(TextEngine):
    """A text engine whose model runs in a worker process."""

    worker: Worker
    loading: Loading

    def __init__(self, plan: Plan) -> None:
        model, _, self._workload, self._budget = plan.admission()
        other = plan.route.settings.tokenizer
        tokenizer = Tokenizer(open_files(other, needs_weights=False) if other else model.files)
        super().__init__(plan, tokenizer, self._workload.max_model_len, self._workload.max_num_seqs)
        self._vocabulary = range(model.architecture.vocabulary)
        self._end_of_text = model.end_of_text()
        self._ids = itertools.count()
        # Keep an ended stream while the caller has a reference to it, to count late tokens.
        self._streams = weakref.WeakValueDictionary[int, WorkerStream]()

    async def load(self, loading: Loading) -> Self:
        """Start the worker, load the model and measure where its warm-up ran."""
        route, budget = self.route, self._budget
        self.loading, self.preallocates_cache = loading, loading.preallocates_cache
        self.loaded_model = loading.export or self.loaded_model
        reservation = reserve(route, route.settings.model, budget.peak_bytes, budget.host_bytes)
        async with self._opening() as undo:
            worker = self.worker = await Worker.start(route, loading.services[0], reservation)
            undo.push_async_callback(worker.close)
            self.placement = loading.measure(await worker.call(loading.call))
            await worker.memory()  # The worker's own report corrects the reservation.
        self.versions, self.holds_reservation = worker.versions, True
        worker.on_chunk = self._deliver
        return self

    @property
    def is_usable(self) -> bool:
        return self.worker.is_usable

    async def status(self) -> SchedulerStatus:
        return await self.worker.call(GetStatus())

    async def activity(self) -> Activity:
        status = await self.status()
        # A slot that is not free counts as a request, even if the scheduler no longer lists one.
        running = max(len(status.running), self._workload.max_num_seqs - status.free_slots)
        return Activity(
            running,
            len(status.waiting),
            status.generated,
            running_tokens=sum(status.running.values()),
            kv_usage=status.kv_usage,
            cpu_s=status.cpu_s,
        )

    def process_ids(self) -> set[int]:
        return self.worker.process_ids()

    async def memory(self) -> MemoryUse:
        return await self.worker.memory()

    async def distributions(self, tokens: list[int], start: int) -> list[Distribution]:
        try:
            return await read_distributions(self.worker, tokens, start)
        except WorkerError as error:
            if not self.is_usable:
                raise
            # Some devices accept only the tokens that they chose themselves.
            raise Unverified(f"The runtime gave no logits. {error}") from None

    async def raise_if_lost(self) -> None:
        await self.worker.raise_if_lost()

    async def kill(self) -> None:
        await self.worker.raise_if_lost()
        await self.worker.crash()
        await self.close()

    async def close(self) -> None:
        await self.worker.close()
        self.has_exited = self.worker.is_gone
        self.holds_reservation = self.worker.reservation.is_held

    async def _start(self, prompt: Prompt, sampling: Sampling) -> WorkerStream:
        if not (ids := self.tokenizer.encode(prompt)):
            raise BadInput("The prompt is empty. Give at least one token.")
        self._check_fits(ids, sampling.max_tokens)
        if unknown := [token for token in ids if token not in self._vocabulary]:
            raise BadInput(
                f"Token {unknown[0]} is outside the model's vocabulary of "
                f"{len(self._vocabulary)}. Check that the tokenizer belongs to this model."
            )
        number, text = next(self._ids), TextStream(self.tokenizer, ids)
        stream = WorkerStream(
            self.worker, number, ids, sampling.max_tokens, text, self._check_not_starved
        )
        self._streams[number] = stream
        self._unfinished.add(stream)
        stop = [] if sampling.ignore_eos else self._end_of_text
        options = sampling.max_tokens, sampling.temperature, sampling.seed
        try:
            await self.worker.call(Submit(number, 0, ids, stop, *options))
        except BaseException:  # The caller gets no stream to cancel, so cancel the request here.
            self.worker.notify(Cancel(number, epoch=1))
            raise
        stream.accepted_s = time.perf_counter() - stream.submitted_at
        return stream

    def _check_not_starved(self) -> None:
        paused = sum(stream.is_paused for stream in self._streams.values())
        if paused >= self._workload.max_num_seqs:
            raise BadInput(
                "This request is queued behind streams that nobody reads. "
                "Read or cancel those streams first, or raise --max-num-seqs."
            )

    def _deliver(self, chunk: Chunk) -> None:
        if any(token not in self._vocabulary for token, _ in chunk.tokens):
            raise ProtocolError("a token outside the model's vocabulary")
        if stream := self._streams.get(chunk.stream):
            stream.receive(chunk)
            if stream.has_ended:
                self._unfinished.discard(stream)
