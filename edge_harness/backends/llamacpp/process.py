"""One llama-server process on loopback, from its start to its confirmed exit."""

import asyncio
import secrets
import textwrap
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from yarl import URL

from ...client.program import ProgramProcess
from ...config.dtypes import gguf_type
from ...config.secrets import scrub, secret_values
from ...planning.budget import Workload
from ..server.http import ServerError, fetch, using_key
from .devices import LlamaRoute
from .log import ServerLog
from .program import environment

_POLL_S = 0.02
_SHOWN_LINES = 8
# llama-server can exit before its logging thread has written the cause.
_FIND_THE_CAUSE = (
    "It did not load the model. If the cause is not shown, run llama-server on the file yourself. "
    "For an unknown architecture or option, update llama.cpp."
)


def server_options(route: LlamaRoute, model: Path, workload: Workload) -> list[str]:
    """Return the options that make llama-server do what the plan says, and nothing else."""
    settings, threads = route.settings, workload.threads
    layers = "all" if settings.gpu_layers is None else settings.gpu_layers
    cache_type = gguf_type(settings.kv_dtype or "float16")
    batch = max(workload.chunk, workload.max_num_seqs)
    options = {
        "model": model,
        "host": "127.0.0.1",
        "port": 0,
        "device": route.gpu or "none",
        **({"gpu-layers": layers} if route.gpu else {}),
        "threads": threads,
        "parallel": workload.max_num_seqs,
        "ctx-size": workload.max_model_len * workload.max_num_seqs,
        "batch-size": batch,
        "ubatch-size": batch,
        "cache-type-k": cache_type,
        "cache-type-v": cache_type,
        "fit": "off",  # It would change the context or the layers to fit the free memory.
        # These two keep copies of KV caches in RAM, up to several GiB.
        "cache-ram": 0,
        "ctx-checkpoints": 0,
        "log-colors": "off",
    }
    pairs = [text for name, value in options.items() for text in (f"--{name}", str(value))]
    # With a mapped file, repacked or offloaded weights would be resident twice.
    return [*pairs, "--no-mmap", "--metrics", "--no-webui", "--offline"]


class LlamaServer:
    """A llama-server that accepts only this process's requests, and does not outlive it."""

    def __init__(self, route: LlamaRoute, options: list[str], variables: Mapping[str, str]) -> None:
        self._route, self._key, self._keys = route, secrets.token_hex(24), ExitStack()
        self.log = ServerLog()
        # After a failed assertion, llama.cpp would attach a debugger, whose output hides the cause.
        variables = {"GGML_NO_BACKTRACE": "1", **variables}
        # Other users can read a command line, but not the environment.
        env = environment({**variables, **route.variables, "LLAMA_API_KEY": self._key})
        command = [route.program, *options]
        self.process = ProgramProcess(command, env, bool(route.gpu), self.log.feed)

    @property
    def url(self) -> URL:
        return URL(f"http://127.0.0.1:{self.log.port}")

    async def until_ready(self) -> None:
        """Wait until the model is loaded. Raise ServerError if the server exits or hangs."""
        timeout_s = self._route.settings.load_timeout
        deadline = time.monotonic() + timeout_s
        while not (self.log.port and await self._is_healthy()):
            if self.process.has_exited:
                raise await self.failure(remedy=_FIND_THE_CAUSE)
            if time.monotonic() > deadline:
                raise await self.failure(f"did not load within --load-timeout ({timeout_s:g} s)")
            await asyncio.sleep(_POLL_S)
        self._keys.enter_context(using_key(self.url, self._key))

    async def stop(self) -> bool:
        """Kill the server, which has nothing to save. Return whether it was seen to exit."""
        self._keys.close()
        return await self.process.stop()

    async def failure(self, what: str | None = None, remedy: str = "") -> ServerError:
        """Stop the server, and return the error to raise. Without `what`, the server has exited."""
        await self.stop()
        route, what = self._route, what or self.process.describe_exit()
        if self.log.failed_assertion:
            what += f", after {self.log.failed_assertion}"
        message = (
            f"{route.name}: the llama-server of {route.settings.model} {what}. {remedy}".strip()
        )
        # llama-server logs the last characters of its key.
        if lines := [it for it in self.process.tail() if "api_keys" not in it][-_SHOWN_LINES:]:
            message += " Its output ends:\n" + textwrap.indent("\n".join(lines), "  | ")
        return ServerError(scrub(message, [self._key, *secret_values(route.spec.env)]))

    async def _is_healthy(self) -> bool:
        with suppress(OSError):
            status, _ = await fetch(self.url / "health", self._route.settings.start_timeout)
            return status == 200
        return False
