"""A loaded model that streams tokens."""

import itertools
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from ..backends.loading import Loading, prepare_loading
from ..backends.server.session import ServerEngine
from ..client.memory import MemoryUse
from ..client.worker import Worker
from ..config.settings import parse_given
from ..errors import BadInput, ExitStatus, WorkerError
from ..models.model import open_files
from ..models.tokenizer import Prompt, TextStream, Tokenizer
from ..planning.plan import Plan
from ..planning.planner import choose_plan
from ..planning.target import reserve
from ..routes.table import load_config
from ..worker.wire.calls import Cancel, GetStatus, SchedulerStatus, Submit
from ..worker.wire.messages import Chunk
from ..worker.wire.protocol import ProtocolError
from .placement import Placement
from .stream import TokenStream


class TextEngine:
    """Made by `open_engine`. It belongs to the event loop that opened it."""

    def __init__(
        self, loading: Loading, worker: Worker, tokenizer: Tokenizer, placement: Placement
    ) -> None:
        self.plan, self.decoder, self.worker = loading.plan, loading.decoder, worker
        self.tokenizer, self.placement = tokenizer, placement
        self.preallocates_cache = loading.preallocates_cache
        model, _, self.workload, self.budget = self.plan.admission()
        self._vocabulary = range(model.architecture.vocabulary)
        self._end_of_text = model.end_of_text()
        self._ids = itertools.count()
        # An ended stream is kept for as long as someone holds it, to count what comes late.
        self._streams: weakref.WeakValueDictionary[int, TokenStream] = weakref.WeakValueDictionary()
        self._unfinished: set[TokenStream] = set()
        worker.on_chunk = self._deliver

    @classmethod
    async def open(cls, plan: Plan) -> Self:
        model, _, _, budget = plan.admission()
        route, settings = plan.route, plan.route.settings
        other = settings.tokenizer and open_files(settings.tokenizer, needs_weights=False)
        tokenizer = Tokenizer(other or model.files)
        loading = await prepare_loading(plan, route)
        reservation = reserve(route, settings.model, budget.peak_bytes, budget.host_bytes)
        worker = None
        try:
            worker = await Worker.start(route, f"{loading.runtime}-text", reservation)
            placement = await loading.load_engine(worker)
            await worker.memory()  # Its own report corrects the reservation.
            return cls(loading, worker, tokenizer, placement)
        except BaseException as error:
            if isinstance(error, WorkerError):
                error.exit_status = ExitStatus.REFUSED  # Nothing has run yet.
            if worker:
                await worker.close()
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def submit(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float = 0,
        seed: int | None = None,
        ignore_eos: bool = False,
    ) -> TokenStream:
        """Start a request, or queue it if every slot is taken."""
        sampling = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
        request = {"max_tokens": self.plan.route.settings.max_tokens, **parse_given(sampling, str)}
        ids = self.tokenizer.encode(prompt)
        self._check_fits(ids, request["max_tokens"] or 0)
        stream = TokenStream(
            self.worker,
            next(self._ids),
            ids,
            TextStream(self.tokenizer, ids),
            self._check_slots_move,
        )
        self._streams[stream.id] = stream
        self._unfinished.add(stream)
        stop = [] if ignore_eos else self._end_of_text
        try:
            await self.worker.call(Submit(stream.id, 0, ids, stop, **request))
        except BaseException:  # The caller gets no stream, so nobody else could cancel it.
            self.worker.notify(Cancel(stream.id, epoch=1))
            raise
        return stream

    async def cancel_unfinished(self) -> None:
        for stream in list(self._unfinished) if self.worker.is_usable else ():
            await stream.cancel()

    async def status(self) -> SchedulerStatus:
        return await self.worker.call(GetStatus())

    async def memory(self) -> MemoryUse:
        return await self.worker.memory()

    async def close(self) -> None:
        await self.worker.close()

    def _check_fits(self, ids: list[int], max_tokens: int) -> None:
        limit = self.workload.max_model_len
        if not ids:
            raise BadInput("The prompt is empty. Give at least one token.")
        if len(ids) + max_tokens > limit:
            raise BadInput(
                f"A prompt of {len(ids)} tokens and {max_tokens} new ones exceed the context of "
                f"{limit}. Shorten the prompt, lower --max-tokens or raise --max-model-len."
            )
        if stranger := [token for token in ids if token not in self._vocabulary][:1]:
            raise BadInput(
                f"Token {stranger[0]} is outside the model's vocabulary of "
                f"{len(self._vocabulary)}. Check that the tokenizer is the model's own."
            )

    def _check_slots_move(self) -> None:
        if sum(stream.is_paused for stream in self._unfinished) >= self.workload.max_num_seqs:
            raise BadInput(
                "This request is queued behind streams that nobody reads. "
                "Read or cancel those first, or raise --max-num-seqs."
            )

    def _deliver(self, chunk: Chunk) -> None:
        if any(token not in self._vocabulary for token, _ in chunk.tokens):
            raise ProtocolError("a token outside the model's vocabulary")
        if stream := self._streams.get(chunk.stream):
            stream.receive(chunk)
            if stream.has_ended:
                self._unfinished.discard(stream)


Engine = TextEngine | ServerEngine


async def load_engine(plan: Plan) -> Engine:
    return await (ServerEngine if plan.route.server else TextEngine).open(plan)


@asynccontextmanager
async def open_engine(**settings: object) -> AsyncIterator[Engine]:
    """Plan, prepare and load a model. Keywords are settings, as in `max_model_len=512`."""
    for name in settings.keys() & {"temperature", "seed"}:
        raise BadInput(f'"{name}" belongs to a request. Give it to submit().')
    plan = choose_plan(config := load_config(settings))
    config.warn_of_unused_models(plan.route.name)
    async with await load_engine(plan) as engine:
        yield engine
