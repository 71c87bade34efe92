"""Read Ollama's next-token distributions over a text. It names tokens by their text alone."""

from functools import cache

import msgspec

from ....config.address import under
from ....errors import Unverified
from ....models.tokenizer import TextCodec, encode_continuation
from ....sessions.distribution import Distribution
from ..discovery import Server
from ..log_probabilities import ask_for_log_probabilities

# Ollama gives at most 20. A few may have no id, and every position must keep the same number.
_ASKED, _KEPT = 20, 16
_ATTEMPTS, _FLAT_TEMPERATURE = 8, 100.0


class _OllamaCandidate(msgspec.Struct):
    token: str
    logprob: float


class _OllamaPosition(msgspec.Struct):
    top_logprobs: list[_OllamaCandidate]


class _OllamaAnswer(msgspec.Struct):
    prompt_eval_count: int
    logprobs: list[_OllamaPosition] = []


async def read_distributions(
    server: Server, tokenizer: TextCodec, tokens: list[int], start: int, timeout_s: float
) -> list[Distribution]:
    """Send one request for each position. The prompt cache makes each a single decode step."""

    @cache
    def id_of(text: str) -> int | None:
        ids = [] if "\N{REPLACEMENT CHARACTER}" in text else encode_continuation(tokenizer, text)
        return ids[0] if len(ids) == 1 else None

    rows = []
    for end in range(start, len(tokens)):
        top = await _candidates(server, tokenizer.as_prompt(tokens[:end]), end, timeout_s)
        by_id: dict[int, float] = {}
        for each in top:
            if (token := id_of(each.token)) is not None and len(by_id) < _KEPT:
                by_id.setdefault(token, each.logprob)
        if len(by_id) < _KEPT or id_of(top[0].token) is None:
            raise Unverified("Ollama's most likely tokens could not be identified by their text.")
        rows.append(Distribution.of_top(by_id))
    return rows


async def _candidates(
    server: Server, prompt: str, prompt_tokens: int, timeout_s: float
) -> list[_OllamaCandidate]:
    """Return the most likely next tokens, best first. Sampling does not change their values."""
    body = {"model": server.model, "prompt": prompt, "raw": True, "think": False, "stream": False}
    body |= {"logprobs": True, "top_logprobs": _ASKED}
    # Ollama reports nothing if it chooses end-of-text or part of a character. Then sample again.
    for seed in range(_ATTEMPTS):
        options = {"num_predict": 1, "stop": [], "top_k": _ASKED, "top_p": 1.0, "seed": seed}
        options["temperature"] = _FLAT_TEMPERATURE if seed else 0
        url, request = under(server.root, "api/generate"), body | {"options": options}
        answer = await ask_for_log_probabilities(url, request, timeout_s, _OllamaAnswer)
        if (read := answer.prompt_eval_count) != prompt_tokens:
            raise Unverified(f"Ollama read {read} tokens of the fixed text, not {prompt_tokens}.")
        if answer.logprobs:
            return answer.logprobs[0].top_logprobs
    raise Unverified("Ollama gave no log-probabilities. Update it.")
