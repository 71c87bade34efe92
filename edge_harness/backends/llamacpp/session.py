"""A text session on a llama-server that the harness starts."""

import asyncio
import logging
import re
import time
from contextlib import AsyncExitStack, ExitStack
from functools import cache
from typing import Any

from ...client.memory import MemoryUse
from ...errors import ExitStatus, WorkerError
from ...machine.resources import processor
from ...models.gguf.weights import GgufWeights
from ...planning.device_lock import DEVICE_LOCKS
from ...planning.ledger import Reservation
from ...planning.plan import Plan
from ...planning.target import reserve, target_of
from ...sessions.placement import Placement
from ...sessions.text import Sampling, TextEngine
from ..server.discovery import Server
from ..server.http import fetch
from ..server.metrics import MetricsPage
from ..server.session import ServerEngine
from ..server.tokenizer import ServerTokenizer
from ..threads import in_daemon_thread
from .devices import LlamaRoute
from .placement import STEP_CONTEXT, measure_schedule
from .process import LlamaServer, server_options

log = logging.getLogger(__name__)

_LOG_DELAY_S = 30.0  # llama-server writes its log from another thread.
_EXIT_GRACE_S = 1.0


class LlamaEngine(ServerEngine):
    """A server's engine that also owns the server, its device lock and its reservation."""

    preallocates_cache = holds_reservation = True

    def __init__(
        self,
        plan: Plan,
        server: Server,
        tokenizer: ServerTokenizer,
        llama: LlamaServer,
        reservation: Reservation,
        held: AsyncExitStack,
    ) -> None:
        super().__init__(plan, server, tokenizer)
        self._llama, self._reservation, self._held = llama, reservation, held
        self._end_is_known = False
        self.end_of_text = llama.log.end_of_text or None
        types = str(plan.dtype), plan.route.settings.kv_dtype or "float16"
        self.precision = min(*types, "float16", key=_bits)  # Attention computes in float16.
        if features := llama.log.cpu_features:
            self.versions = {**self.versions, "cpu_features": " ".join(features)}
        unused = llama.log.unused_instructions(processor().instruction_sets)
        if unused and (self.route.uses_cpu_provider or self.route.settings.gpu_layers is not None):
            self.advice = _warn_of_unused(", ".join(unused))

    @property
    def is_usable(self) -> bool:
        return super().is_usable and not self._llama.process.has_exited

    def process_ids(self) -> set[int]:
        return {self._llama.process.pid}

    async def memory(self) -> MemoryUse:
        await self.raise_if_lost()
        assert isinstance(self.route, LlamaRoute)
        gpu = self.route.gpu
        use = self._llama.process.peak_memory(self._llama.log.bytes_on(gpu) if gpu else None)
        for pool, peak in use.by_pool(target_of(self.route)).items():
            self._reservation.correct(pool, peak)
        return use

    async def raise_if_lost(self) -> None:
        if self._llama.process.has_exited and not self._end_is_known:
            self._end_is_known = True
            raise await self._llama.failure()

    async def kill(self) -> None:
        await self.raise_if_lost()
        self._end_is_known = True
        await self._llama.stop()
        await self.close()

    async def close(self) -> None:
        self._end_is_known |= self.is_usable
        async with self._held:
            await super().close()
        self.has_exited = self._llama.process.is_gone
        self.holds_reservation = self._reservation.is_held

    def _metrics_page(self) -> MetricsPage:
        return MetricsPage(self.server.address)

    def _sampling_options(self, sampling: Sampling) -> dict[str, Any]:
        """Return the options of plain sampling. By default, llama.cpp also cuts the tail."""
        options = super()._sampling_options(sampling)
        if sampling.temperature:
            return options | {"samplers": ["temperature"]}
        return options | {"samplers": ["top_k"], "top_k": 1}


async def start_engine(plan: Plan) -> TextEngine:
    """Download the model if needed, measure its placement, and start its server."""
    model, _, workload, budget = plan.admission()
    route, weights, files = plan.route, model.weights, model.files
    assert isinstance(route, LlamaRoute) and isinstance(weights, GgufWeights)  # noqa: PT018
    parts = in_daemon_thread(lambda: list(map(files.path, files.weight_files())))
    options = server_options(route, (await asyncio.wrap_future(parts))[0], workload)
    variables = dict.fromkeys(("MKL_NUM_THREADS", "OMP_NUM_THREADS"), str(workload.threads))
    reservation = reserve(route, route.settings.model, budget.peak_bytes, budget.host_bytes)
    started: list[LlamaServer] = []

    async def start(more_options: list[str], **more_variables: str) -> LlamaServer:
        started.append(LlamaServer(route, options + more_options, variables | more_variables))
        await started[-1].until_ready()
        return started[-1]

    async def stop() -> None:
        with lock:
            if all([await each.stop() for each in started]):
                reservation.release()

    held, lock = AsyncExitStack(), ExitStack()
    held.push_async_callback(stop)
    try:
        device = target_of(route).lock_name
        lock.callback(await DEVICE_LOCKS.take(device, route.settings.load_timeout))
        # The schedule is only in the debug log, which slows every step. So it gets its own process.
        tracing = await start(["--verbose", "--no-warmup"], GGML_SCHED_DEBUG="2")
        placement = await _trace_a_step(tracing, route, weights)
        llama = await start(["--log-verbosity", "4"])
        url, sizes = llama.url, (workload.max_model_len, workload.max_num_seqs)
        server = Server(url, url / "v1", route.settings.model, "llamacpp", route.build, *sizes)
        tokenizer = await asyncio.to_thread(ServerTokenizer.find, server, route.settings)
        engine = LlamaEngine(plan, server, tokenizer, llama, reservation, held)
    except BaseException as error:
        await held.aclose()
        if isinstance(error, WorkerError):  # No test has run yet.
            error.exit_status = ExitStatus.REFUSED
        raise
    engine.placement = placement
    return engine


async def _trace_a_step(server: LlamaServer, route: LlamaRoute, weights: GgufWeights) -> Placement:
    """Generate two tokens, stop the server, and return the placement of the second step."""
    url = server.url / "completion"
    body = {"prompt": [0] * (STEP_CONTEXT - 1), "n_predict": 2, "ignore_eos": True}
    try:
        # The status does not matter: the step has run even if its tokens make no valid text.
        await fetch(url, route.settings.call_timeout, body | {"stream": True}, key_for=url)
    except OSError as error:
        await asyncio.wait([server.process.exited], timeout=_EXIT_GRACE_S)
        has_exited = server.process.has_exited
        raise await server.failure(None if has_exited else f"ran no step ({error})") from None
    deadline = time.monotonic() + _LOG_DELAY_S
    while not server.log.has_served and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    await server.stop()
    return measure_schedule(route, weights, server.log.last_graph if server.log.has_served else [])


def _bits(dtype: str) -> int:
    """Return the significant bits of a type, roughly."""
    floats = {"float32": 24, "float16": 11, "bfloat16": 9}
    return floats.get(dtype) or int((re.findall(r"\d+", dtype) or [0])[0])


@cache
def _warn_of_unused(instructions: str) -> str:
    advice = (
        f"This build of llama.cpp does not use the processor's {instructions} instructions, so it "
        "is slower than it could be. Use a release from llama.cpp, or build it on this host."
    )
    log.warning("%s", advice)
    return advice
