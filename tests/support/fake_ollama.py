"""A fake Ollama on loopback, written from its API docs."""

import asyncio
import json
from dataclasses import dataclass

from aiohttp import web

from .fake_server import FakeServer


@dataclass
class FakeOllama(FakeServer):
    model: str = "small:latest"
    context: int = 16384
    quantisation: str = "Q4_K_M"
    gpu_bytes: int = 0
    load_s: float = 0
    ends_after: object = None
    """A function that takes a prompt, and returns the tokens before end-of-text, or None."""
    last_line: object = None
    """A line that replaces the last line of each answer."""
    letters: str = "abcdefghijklmnopqrstuvwxyz"

    async def _route(self, request):
        body = await request.json() if request.can_read_body else {}
        if request.path == "/":
            return web.Response(text="Ollama is running")
        if body.get("model", self.model) != self.model:
            return web.json_response({"error": f"model '{body['model']}' not found"}, status=404)
        if body.get("prompt") or body.get("messages"):
            return await self._answer(request, body)
        if request.path == "/api/generate":
            await asyncio.sleep(self.load_s)
        loaded = {"name": self.model, "size": 1000, "size_vram": self.gpu_bytes}
        page = {
            "/v1/models": {"data": [{"id": self.model, "owned_by": "library"}]},
            "/api/version": {"version": "0.24.0"},
            "/api/show": {"details": {"quantization_level": self.quantisation}},
            "/api/generate": {"done": True, "done_reason": "load"},
            "/api/ps": {"models": [loaded | {"context_length": self.context}]},
        }.get(request.path)
        return web.json_response(page) if page else web.Response(status=404)

    async def _answer(self, request, body):
        self.requests.append(body)
        prompt = body.get("prompt") or "".join(each["content"] for each in body["messages"])
        count = min(body["options"]["num_predict"], self.longest_answer)
        end = self.ends_after and self.ends_after(prompt)
        has_stopped = end is not None and end < count
        count = end if has_stopped else count
        texts = [self.letters[at % len(self.letters)] for at in range(count)]
        lines = [
            {"response": text} if "prompt" in body else {"message": {"content": text}}
            for text in texts
        ]
        last = {"done": True, "done_reason": "stop" if has_stopped else "length"}
        # Like old versions, this one disregards `truncate`. One token is about three characters.
        last["prompt_eval_count"] = min(len(prompt) // 3 + 1, self.context, self.longest_prompt)
        last["eval_count"] = count + has_stopped
        ending = json.dumps(last) if self.last_line is None else self.last_line
        text = "\n".join([*map(json.dumps, lines), ending, ""])
        return web.Response(text=text, content_type="application/x-ndjson")
