"""A text session on Ollama."""

import asyncio
from collections.abc import Callable
from typing import Any, Self

import aiohttp
import psutil

from ....config.address import under
from ....machine.server_processes import ServerProcesses
from ....models.tokenizer import Chat, Prompt, as_source
from ....planning.plan import Plan
from ....sessions.distribution import Distribution
from ....sessions.text import ClaimedMemory
from ..request import Requester
from ..session import ServerEngine
from ..streaming.events import BrokenStream, Transcript
from ..tokenizer import Encoded
from . import api
from .log_probabilities import read_distributions
from .transcript import OllamaTranscript

# Ollama's default repetition penalty, or a Modelfile's, would change greedy output.
_NO_PENALTIES = {"repeat_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


class OllamaRequester(Requester):
    transcript_type = OllamaTranscript

    @property
    def sends_ids(self) -> bool:
        return False

    async def stream(
        self, prompt: Prompt, options: dict[str, Any], on_send: Callable[[], None]
    ) -> aiohttp.ClientResponse:
        """Send a chat to /api/chat, and any other prompt to /api/generate without a template."""
        sampling = {"num_predict": options["max_tokens"], **_NO_PENALTIES}
        sampling |= {key: options[key] for key in options.keys() & {"temperature", "seed"}}
        if options.get("ignore_eos"):  # Only the Modelfile's stop strings can be turned off.
            sampling["stop"] = []
        body: dict[str, Any] = {"options": sampling, "truncate": False}
        if isinstance(source := self._source_of(prompt), str):
            # With `think`, Ollama would remove a thinking model's tags from the text.
            path, body = "generate", body | {"prompt": source, "raw": True, "think": False}
        else:
            path, body = "chat", body | {"messages": source}
        return await self._open_stream(under(self._server.root, f"api/{path}"), body, on_send)

    def _source_of(self, prompt: Prompt) -> str | Chat:
        if source := as_source(prompt):
            return source
        if isinstance(prompt, Encoded) and not self._tokenizer.is_exact:
            return prompt.source
        return self._tokenizer.as_prompt(self._tokenizer.encode(prompt))


class OllamaEngine(ServerEngine):
    stops_at_end_of_text = True
    _requester_type = OllamaRequester
    _server_context: int | None = None

    @classmethod
    async def open(cls, plan: Plan) -> Self:
        """Open the session and load the model, because only then does Ollama choose a context."""
        engine = await super().open(plan)
        timeout_s = plan.route.settings.load_timeout
        async with engine._opening() as undo:
            undo.push_async_callback(engine.close)
            loaded = await asyncio.to_thread(api.load, engine.server, timeout_s)
        if loaded and loaded.size > 0:
            engine.claimed_memory = ClaimedMemory(loaded.size, loaded.size_vram)
        if loaded and (context := loaded.context_length) > 0:
            engine._server_context = context
            limit = min(context, engine.context_limit or context)
            engine.context_limit = engine.max_model_len = limit
        return engine

    async def distributions(self, tokens: list[int], start: int) -> list[Distribution]:
        timeout_s = self.route.settings.call_timeout
        return await read_distributions(self.server, self.tokenizer, tokens, start, timeout_s)

    def processes(self) -> ServerProcesses:
        return ServerProcesses(self.process_ids(), self._serves_another_model)

    def _serves_another_model(self, process: psutil.Process) -> bool:
        """Return whether the process is Ollama's runner of another loaded model."""
        files = api.WEIGHTS_FILE.findall(" ".join(process.cmdline()))
        return bool(files and self.server.weights) and self.server.weights not in files

    async def _check_claims(self, prompt: Prompt, transcript: Transcript) -> str | None:
        """Also check that the request fitted. If not, Ollama drops part of the prompt silently."""
        read, context = transcript.usage.prompt_tokens or 0, self._server_context
        if context and read + (made := transcript.usage.completion_tokens or 0) > context:
            raise BrokenStream(
                f"Ollama cut the prompt: {read} prompt tokens and {made} new tokens do not fit in "
                f"its context of {context}. Raise OLLAMA_CONTEXT_LENGTH or the model's num_ctx."
            )
        return await super()._check_claims(prompt, transcript)
