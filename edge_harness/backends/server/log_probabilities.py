"""Read a server's next-token distributions over a text, in each family's own way."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from yarl import URL

from ...config.address import under
from ...errors import Unverified
from ...sessions.distribution import TOP_TOKENS, Distribution
from .discovery import Server
from .http import as_json, fetch, quoted

T = TypeVar("T")
Reader = Callable[[Server, list[int], int, float], Awaitable[list[Distribution]]]

_LLAMA_CPP_TOP = 2048  # It has no limit, and 64 tokens would miss a quarter of the divergence.
_VLLM_DEFAULT_LIMIT = 20  # The default of its --max-logprobs.


class _Candidate(msgspec.Struct):
    logprob: float
    id: int = -1


class _LlamaCppToken(msgspec.Struct):
    top_logprobs: list[_Candidate]


class _LlamaCppAnswer(msgspec.Struct):
    completion_probabilities: tuple[_LlamaCppToken]


class _VllmChoice(msgspec.Struct):
    prompt_logprobs: list[dict[int, _Candidate] | None]


class _VllmAnswer(msgspec.Struct):
    choices: tuple[_VllmChoice]


class _SglangDetails(msgspec.Struct):
    input_top_logprobs: list[list[tuple[float, int, Any]] | None]


class _SglangAnswer(msgspec.Struct):
    meta_info: _SglangDetails


async def _from_llama_cpp(
    server: Server, tokens: list[int], start: int, timeout_s: float
) -> list[Distribution]:
    """Send one request for each position. The prompt cache makes each a single decode step."""
    url, rows = under(server.root, "completion"), []
    body = {"model": server.model, "n_predict": 1, "n_probs": _LLAMA_CPP_TOP, "cache_prompt": True}
    for end in range(start, len(tokens)):
        # The server reports nothing for a token that ends inside a character, so force the text's
        # own token. The reported probabilities are those before the bias.
        forced = {"prompt": tokens[:end], "temperature": 0, "logit_bias": [[tokens[end], 1000]]}
        answer = await ask_for_log_probabilities(url, body | forced, timeout_s, _LlamaCppAnswer)
        top = answer.completion_probabilities[0].top_logprobs
        rows.append(Distribution.of_top({each.id: each.logprob for each in top}))
    return rows


async def _from_vllm(
    server: Server, tokens: list[int], start: int, timeout_s: float
) -> list[Distribution]:
    async def ask(count: int) -> _VllmAnswer:
        body = {"model": server.model, "prompt": tokens, "max_tokens": 1, "prompt_logprobs": count}
        return await ask_for_log_probabilities(
            under(server.api, "completions"), body, timeout_s, _VllmAnswer
        )

    try:
        answer = await ask(TOP_TOKENS)
    except Unverified:
        answer = await ask(_VLLM_DEFAULT_LIMIT)
    return [
        Distribution.of_top({token: each.logprob for token, each in (row or {}).items()})
        for row in answer.choices[0].prompt_logprobs[start:]
    ]


async def _from_sglang(
    server: Server, tokens: list[int], start: int, timeout_s: float
) -> list[Distribution]:
    body = {"input_ids": tokens, "sampling_params": {"max_new_tokens": 1}, "return_logprob": True}
    body |= {"top_logprobs_num": TOP_TOKENS, "logprob_start_len": 0}
    answer = await ask_for_log_probabilities(
        under(server.root, "generate"), body, timeout_s, _SglangAnswer
    )
    return [
        Distribution.of_top({token: value for value, token, _ in row or ()})
        for row in answer.meta_info.input_top_logprobs[start:]
    ]


READERS: dict[str | None, Reader] = {
    "llamacpp": _from_llama_cpp,
    "vllm": _from_vllm,
    "sglang": _from_sglang,
}


async def ask_for_log_probabilities(
    url: URL, body: object, timeout_s: float, answer_type: type[T]
) -> T:
    try:
        status, data = await fetch(url, timeout_s, body, key_for=url)
        if status == 200:
            return msgspec.json.decode(data, type=answer_type)
        problem = f"HTTP {status}: {quoted(as_json(data)):.200}"
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        problem = quoted(error)
    raise Unverified(f"The server gave no log-probabilities ({problem}).")
