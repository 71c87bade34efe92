"""The interface of a loaded text model, on a worker or on a server."""

from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from ..client.memory import MemoryUse
from ..config.settings import parse_given
from ..errors import BadInput, Unverified
from ..machine.server_processes import ServerProcesses
from ..models.tokenizer import Prompt, TextCodec
from ..planning.plan import Plan
from ..planning.planner import DEFAULT_CONTEXT, choose_plan
from ..routes.table import load_config
from .activity import Activity
from .distribution import Distribution
from .session import Session
from .stream import TokenStream


@dataclass(frozen=True)
class Sampling:
    """The options of one request."""

    ignore_eos: bool
    with_ids: bool
    max_tokens: int
    temperature: float = 0
    seed: int | None = None


@dataclass(frozen=True)
class ClaimedMemory:
    """What a server says that its model takes. The harness has not observed it."""

    total_bytes: int
    gpu_bytes: int

    def __str__(self) -> str:
        return f"{self.gpu_bytes / self.total_bytes:.0%} of the model on a GPU"


class TextEngine(Session):
    """A text model that streams tokens. `open_engine` returns one."""

    preallocates_cache = False
    """Whether every sequence's KV cache is in memory from the start."""
    bars_end_of_text = False
    """Whether `ignore_eos` forbids the end-of-text token, instead of generating past it."""
    stops_at_end_of_text = False
    """Whether the backend is known to end an answer at end-of-text, even with `ignore_eos`."""
    claimed_memory: ClaimedMemory | None = None
    end_of_text: set[int] | None = None
    """The tokens that end an answer, if the runtime adds to those in the model's files."""
    advice: str | None = None
    """Something in the installation that the user should know of, and that fails no criterion."""
    has_exited = holds_reservation = False
    """Whether the engine's processes have exited, and whether its memory is still reserved."""

    def __init__(
        self, plan: Plan, tokenizer: TextCodec, context_limit: int | None, max_num_seqs: int | None
    ) -> None:
        self.plan, self.route, self.tokenizer = plan, plan.route, tokenizer
        self.loaded_model = plan.model
        """The files that the engine runs: the plan's model or its export. None for a server."""
        self.context_limit, self.max_num_seqs = context_limit, max_num_seqs
        self.max_model_len = context_limit or DEFAULT_CONTEXT
        is_halved = plan.dtype == "float32" and plan.route.float32_runs_as == "fp16"
        self.precision = "float16" if is_halved else plan.dtype
        """The least precise type that the engine computes in, which sets the parity bounds."""
        self._unfinished: set[TokenStream] = set()

    @property
    @abstractmethod
    def is_usable(self) -> bool: ...

    async def __call__(self, prompt: Prompt) -> str:
        """Return the whole greedy answer to a prompt."""
        return (await (await self.submit(prompt)).finish()).text

    async def submit(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float = 0,
        seed: int | None = None,
        ignore_eos: bool = False,
        with_ids: bool = False,
    ) -> TokenStream:
        """Start a request, or queue it if every slot is taken.

        `with_ids` asks for token ids even from a server that is slower when it returns them.
        """
        given = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
        chosen = {"max_tokens": self.route.settings.max_tokens, **parse_given(given, str)}
        return await self._start(prompt, Sampling(ignore_eos, with_ids, **chosen))

    @abstractmethod
    async def activity(self) -> Activity:
        """Return the backend's gauges and counters, or raise ActivityUnreadable."""

    def processes(self) -> ServerProcesses:
        """Return the processes of a server on this host, or raise Unreadable."""
        return ServerProcesses(self.process_ids())

    async def memory(self) -> MemoryUse:
        """Return the backend's peak memory so far."""
        raise Unverified(f"{self.route.name} does not report its memory.")

    async def greedy_ids(self, prompt: list[int], count: int) -> list[int] | None:
        """Return greedy token ids without streaming, or None if the backend has no such call.

        This is for backends whose streams leave out some ids.
        """
        return None

    async def distributions(self, tokens: list[int], start: int) -> list[Distribution]:
        """Return the model's prediction of each of `tokens[start:]`, given the tokens before it.

        Raise Unverified, with the reason, if the backend gives no log-probabilities.
        """
        raise Unverified(f"{self.route.name} does not report log-probabilities by token id.")

    async def raise_if_lost(self) -> None:
        """Raise WorkerError if the backend died while no request was waiting for it."""

    async def kill(self) -> None:
        """End the engine as a crash would. Only processes that the harness started are killed."""
        await self.close()

    async def cancel_unfinished(self) -> None:
        for stream in list(self._unfinished) if self.is_usable else ():
            await stream.cancel()

    @abstractmethod
    async def _start(self, prompt: Prompt, sampling: Sampling) -> TokenStream: ...

    def _check_fits(self, ids: list[int], max_tokens: int) -> None:
        if ids and (limit := self.context_limit) and len(ids) + max_tokens > limit:
            is_server = self.route.spec.backend.is_external
            remedy = "raise the server's context" if is_server else "raise --max-model-len"
            raise BadInput(
                f"A prompt of {len(ids)} tokens and {max_tokens} new tokens exceed the context of "
                f"{limit}. Shorten the prompt, lower --max-tokens or {remedy}."
            )


async def load_engine(plan: Plan) -> TextEngine:
    return await plan.route.spec.backend.open_text(plan)


@asynccontextmanager
async def open_engine(**settings: object) -> AsyncIterator[TextEngine]:
    """Plan, prepare and load a model. Keywords are settings, as in `max_model_len=512`."""
    for name in settings.keys() & {"temperature", "seed"}:
        raise BadInput(f'"{name}" belongs to a request. Give it to submit().')
    plan = choose_plan(config := load_config(settings))
    config.warn_of_unused(plan.route.name)
    async with await load_engine(plan) as engine:
        yield engine
