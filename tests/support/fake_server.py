"""A fake OpenAI-compatible server on loopback, with a known speed and selectable faults.

    with FakeServer(tok_s=50, faults={"role_null"}) as server: ...   # in a thread
    python -m tests.support.fake_server '{"tok_s": 50}'              # prints its address

Token `n` of a request is due `first_token_s + n / tok_s` after the request arrived. The tokenizer
has one token per byte. Fields can be changed while the server runs.
"""

import asyncio
import json
import math
import sys
import threading
import time
from dataclasses import dataclass, field

from aiohttp import web

FAULTS = {
    "role_absent": "a first chunk comes at once, with a role and no content",
    "role_null": "the same, with a null content",
    "role_empty": "the same, with an empty content",
    "reasoning": "the first half of a chat's tokens come under `reasoning`",
    "reasoning_content": "the same, under `reasoning_content`",
    "empty_text": "every other token has no text",
    "withholds_empty": "a token without text gets no chunk",
    "lone_first_token": "the first chunk has one token, as with speculative decoding",
    "error_event": "an error event comes after five tokens",
    "no_finish_reason": "the stream ends after five tokens",
    "drops_connection": "the connection is cut after five tokens",
    "stalls": "nothing comes after five tokens",
    "stops_at_eos": "the answer ends after 20 tokens, whatever ignore_eos says",
    "no_usage": "the server sends no usage",
    "overcounts": "the usage counts all requested tokens, but the answer stops after 20",
    "sends_a_sixth": "the usage counts all requested tokens, but only a sixth of them are sent",
    "zero_usage": "every count in the usage is 0",
    "only_done": "the complete answer ends with [DONE], but has no finish reason",
    "bare_cr": "lines end in a carriage return alone",
    "tool_calls": "a chat's tokens come as the arguments of a tool call",
    "keeps_generating": "a request goes on when its client leaves",
    "hides_abandoned": "such a request is left out of the gauges",
    "keeps_the_slot": "a request whose client left stops, but stays in the gauges",
    "cancels_all": "a client that leaves ends every request",
    "frozen_gauges": "the gauges stay at 0",
    "no_metrics": "there is no /metrics",
    "no_tokenize": "there is no /tokenize",
    "no_chat_template": "/tokenize refuses a chat, as for a base model",
    "no_id_prompts": "a prompt of ids is refused",
    "chat_only": "there is no /v1/completions",
    "strict": "a field that OpenAI does not know is refused",
}
_METRICS = {
    "vllm": ("num_requests_running", "num_requests_waiting", "generation_tokens_total"),
    "llamacpp": ("requests_processing", "requests_deferred", "tokens_predicted_total"),
    "sglang": ("num_running_reqs", "num_queue_reqs", "generation_tokens_total"),
    "lemonade": ("requests_processing", "requests_deferred", "tokens_predicted_total"),
}


@dataclass
class FakeServer:
    tok_s: float = 50
    first_token_s: float = 0.2
    chunk_tokens: int = 1
    family: str = "vllm"
    """The kind of server whose metrics are imitated."""
    owned_by: str | None = None
    """The owner that /v1/models reports. The default is `family`."""
    gives_ids: bool = False
    faults: set = field(default_factory=set)
    model: str = "fake-model"
    context: int = 4096
    longest_answer: int = 1 << 30
    longest_prompt: int = 1 << 30
    """Longer prompts are cut without an error."""
    held_bytes: int = 0
    """The size of a proxy's buffer. The proxy sends each full buffer in three writes."""
    ranks: int = 1
    """SGLang's tensor-parallel ranks. Each rank reports the same scheduler metrics."""
    slots: int = 1000
    longest_lag_s: float = 0.05
    """The server catches up after a shorter delay. A longer one postpones the later tokens too."""
    token_cpu_s: float = 0
    """The CPU time that each token takes."""
    cache_bytes: int = 0
    """The memory that each token of the latest prompt takes."""
    key: str | None = None
    page: str | None = None
    """Text to serve at /metrics instead of the real metrics."""
    answer: object = None
    """A function that takes a prompt's ids and a count, and returns each token's (id, text)."""

    running: int = 0
    waiting: int = 0
    generated: int = 0
    finished_tokens: int = 0
    prompt_tokens: int = 0
    steps: int = 0
    decoded: int = 0
    """The generated tokens, without each request's first token."""
    requests: list = field(default_factory=list)
    """The body of each completion request."""
    authorizations: list = field(default_factory=list)

    def __enter__(self):
        assert set(self.faults) <= FAULTS.keys(), set(self.faults) - FAULTS.keys()
        ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(ready)), daemon=True)
        self._thread.start()
        assert ready.wait(30)
        return self

    def __exit__(self, *_):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join(30)

    async def _serve(self, ready):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        self._slots, self._cancels, self._leader = asyncio.Semaphore(self.slots), 0, None
        app = web.Application(client_max_size=64 << 20)
        app.router.add_route("*", "/{path:.*}", self._route)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        self.port = runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"
        ready.set()
        await self._stop.wait()
        await runner.cleanup()

    async def _route(self, request):
        path, faults = request.path, self.faults
        self.authorizations.append(given := request.headers.get("Authorization"))
        if self.key and given != f"Bearer {self.key}":
            return _refuse(401, f"Incorrect API key: {given}")
        body = await request.json() if request.can_read_body else {}
        if path == "/v1/models":
            card = {"id": self.model, "owned_by": self.owned_by or self.family}
            return web.json_response({"data": [card | {"max_model_len": self.context}]})
        if path in ("/version", "/props", "/get_server_info"):
            return web.json_response({"version": "1.2.3"})
        if path == "/metrics" and "no_metrics" not in faults:
            return web.Response(text=self._metrics() if self.page is None else self.page)
        if path == "/tokenize" and "no_tokenize" not in faults:
            if "messages" in body and "no_chat_template" in faults:
                return _refuse(400, "You must provide a chat template")
            return web.json_response({"tokens": _ids(body)})
        if path == "/apply-template":
            return web.json_response({"prompt": bytes(_ids(body)).decode()})
        if path == "/detokenize":
            return web.json_response({"prompt": bytes(body["tokens"]).decode(errors="replace")})
        if path == "/v1/chat/completions" or (
            path == "/v1/completions" and "chat_only" not in faults
        ):
            return await self._complete(request, body)
        return _refuse(404, "Not found")

    def _metrics(self):
        gauges = (0, 0) if "frozen_gauges" in self.faults else (self.running, self.waiting)
        tokens = self.generated if self.family == "vllm" else self.finished_tokens
        figures = dict(zip(_METRICS[self.family], (*gauges, tokens), strict=True))
        figures["prompt_tokens_total"] = self.prompt_tokens
        if self.family in ("llamacpp", "lemonade"):
            figures["n_decode_total"] = self.steps
        if self.family == "lemonade":  # Lemonade renames and labels its llama-server's metrics.
            lines = (f'{name}{{recipe="llamacpp"}} {value}' for name, value in figures.items())
            return "lemonade_server_up 1\n" + "".join(f"lemonade_llamacpp_{it}\n" for it in lines)
        if self.family == "sglang":
            by_rank = {name: figures.pop(name) for name in _METRICS["sglang"][:2]}
            for rank in range(self.ranks):
                labels = f'tp_rank="{rank}",pp_rank="0",moe_ep_rank="0"'
                figures |= {f"{name}{{{labels}}}": value for name, value in by_rank.items()}
                live = {"decode": self.decoded, "prefill_compute": self.prompt_tokens}
                for mode, value in live.items():
                    figures[f'realtime_tokens_total{{{labels},mode="{mode}"}}'] = value
        return "".join(f"{self.family}:{name} {value}\n" for name, value in figures.items())

    async def _complete(self, request, body):
        if "no_id_prompts" in self.faults and isinstance(body.get("prompt"), list):
            return _refuse(400, "prompt must be a string")
        for name in {"return_token_ids", "ignore_eos"} & body.keys():
            if "strict" in self.faults:
                return _refuse(400, f"Unrecognized request argument: {name}")
        self.requests.append(body)
        reply = _Reply(self, request, body)
        if not body.get("stream"):
            self.prompt_tokens += len(reply.prompt)
            self.generated, self.finished_tokens = self.generated + 1, self.finished_tokens + 1
            choice = {"text": "a", "message": {"content": "a"}, "finish_reason": "length"}
            return web.json_response({"choices": [choice], "usage": reply.usage(1)})
        await reply.response.prepare(request)
        self.waiting += 1
        async with self._slots:
            self.waiting, self.running = self.waiting - 1, self.running + 1
            try:
                await self._generate(reply)
            finally:
                self.running -= reply.is_counted
                self._leader = None if self._leader is reply else self._leader
        return reply.response

    async def _generate(self, reply):
        faults, cancels = self.faults, self._cancels
        start = self._loop.time() + self.first_token_s
        self.prompt_tokens += len(reply.prompt)
        self._cache = None
        self._cache = b"k" * (self.cache_bytes * len(reply.prompt))
        for fault, delta in {
            "absent": {},
            "null": {"content": None},
            "empty": {"content": ""},
        }.items():
            if f"role_{fault}" in faults:
                first = {"delta": {"role": "assistant", **delta}} if reply.is_chat else {"text": ""}
                await reply.send({"choices": [first]})
        held, reason = [], "stop" if "stops_at_eos" in faults else "length"
        for index, token in enumerate(reply.tokens):
            await asyncio.sleep((due := start + index / self.tok_s) - self._loop.time())
            # A burst after a pause of this process would look like a proxy, or end a request early.
            if (lag_s := self._loop.time() - due) > self.longest_lag_s:
                start += lag_s
            if reply.is_disconnected and not await self._should_continue(reply):
                return
            if index == 5 and await reply.breaks():
                return
            if "cancels_all" in faults and self._cancels > cancels:
                reply.tokens, reason = reply.tokens[:index], "stop"
                break
            until = time.thread_time() + self.token_cpu_s
            while time.thread_time() < until:
                pass
            self._leader = self._leader or reply  # Requests that run together share their steps.
            self.generated, self.steps = self.generated + 1, self.steps + (self._leader is reply)
            self.decoded += index > 0
            held.append(token)
            is_due = len(held) >= self.chunk_tokens or (not index and "lone_first_token" in faults)
            if is_due and (token[1] or "withholds_empty" not in faults):
                await reply.send_tokens(held, index)
                held = []
        if held:
            await reply.send_tokens(held, len(reply.tokens))
        self.finished_tokens += len(reply.tokens)
        await reply.end(reason)

    async def _should_continue(self, reply):
        self._cancels += 1
        if "keeps_the_slot" in self.faults:
            reply.is_counted = False
        if "hides_abandoned" in self.faults and reply.is_counted:
            self.running, reply.is_counted = self.running - 1, False
        return "keeps_generating" in self.faults


class _Reply:
    def __init__(self, server, request, body):
        self._server, self._request, self.is_counted = server, request, True
        self.prompt, self.is_chat = _ids(body), "messages" in body
        self.prompt, self._held = self.prompt[: server.longest_prompt], b""
        self.response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self._gives_ids = server.gives_ids and body.get("return_token_ids")
        self._asked = body.get("max_tokens", 16)
        is_short = {"stops_at_eos", "overcounts"} & set(server.faults)
        count = min(self._asked, 20 if is_short else server.longest_answer)
        count //= 6 if "sends_a_sixth" in server.faults else 1
        empty = "empty_text" in server.faults
        plain = ((97 + n % 26, "" if empty and n % 2 else chr(97 + n % 26)) for n in range(count))
        self.tokens = list(server.answer(self.prompt, count) if server.answer else plain)

    @property
    def is_disconnected(self):
        return self._request.transport is None or self._request.transport.is_closing()

    def usage(self, tokens):
        prompt = len(self.prompt)
        if {"overcounts", "sends_a_sixth"} & set(self._server.faults):
            tokens = self._asked
        if "zero_usage" in self._server.faults:
            prompt = tokens = 0
        return {
            "prompt_tokens": prompt,
            "completion_tokens": tokens,
            "total_tokens": prompt + tokens,
        }

    async def send(self, event):
        if isinstance(event, dict):
            event = json.dumps({"id": "cmpl-1", "created": 1, "model": self._server.model} | event)
        end = "\r" if "bare_cr" in self._server.faults else "\n"
        self._held += f"data: {event}{end}{end}".encode()
        if len(self._held) < self._server.held_bytes and event != "[DONE]":
            return
        data, self._held = self._held, b""
        size = self._server.held_bytes // 3 or len(data)
        for start in range(0, len(data), size):
            if start:
                await asyncio.sleep(0.002)
            if not self.is_disconnected:
                await self.response.write(data[start : start + size])

    async def send_tokens(self, tokens, index):
        text, key = "".join(text for _, text in tokens), "content"
        if index < len(self.tokens) / 2:
            key = next(iter({"reasoning", "reasoning_content"} & set(self._server.faults)), key)
        choice = {"delta": {key: text}} if self.is_chat else {"text": text}
        if self.is_chat and "tool_calls" in self._server.faults:
            choice = {"delta": {"tool_calls": [{"index": 0, "function": {"arguments": text}}]}}
        if self._gives_ids:
            choice["token_ids"] = [token for token, _ in tokens]
        await self.send({"choices": [{"index": 0, **choice, "finish_reason": None}]})

    async def breaks(self):
        faults = set(self._server.faults)
        if "error_event" in faults:
            await self.send({"error": {"message": "The engine died"}})
            await self.send("[DONE]")
        if "drops_connection" in faults:
            self._request.transport.close()
        while "stalls" in faults and not self.is_disconnected:
            await asyncio.sleep(0.01)
        return faults & {"error_event", "no_finish_reason", "drops_connection", "stalls"}

    async def end(self, reason):
        last = {"delta": {}} if self.is_chat else {"text": ""}
        ids = {"token_ids": []} if self._gives_ids else {}
        if "only_done" not in self._server.faults:
            await self.send({"choices": [{"index": 0, **last, **ids, "finish_reason": reason}]})
        if "no_usage" not in self._server.faults:
            await self.send({"choices": [], "usage": self.usage(len(self.tokens))})
        await self.send("[DONE]")


def _ids(body):
    # A chat has as many tokens as with the tiny model's template.
    chat = "".join(f"[{it['role']}]{it['content']}\n" for it in body.get("messages", ()))
    chat += "[assistant]" if chat else ""
    prompt = body.get("prompt") or body.get("content") or chat
    return list(prompt.encode()) if isinstance(prompt, str) else prompt


def _refuse(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


if __name__ == "__main__":
    traits = json.loads(sys.argv[1] if sys.argv[1:] else "{}")
    with FakeServer(**{"longest_lag_s": math.inf} | traits) as served:  # Benchmarks need its speed.
        print(served.url, flush=True)
        sys.stdin.read()  # Exit when the parent process closes standard input.
