"""Check the counts in a server's `usage` against the prompt that was sent and the text received."""

import asyncio
import operator
import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

from ...errors import HarnessError
from ...models.tokenizer import Prompt, as_source
from ..threads import in_daemon_thread
from .streaming.events import BrokenStream, Piece, Transcript
from .tokenizer import ServerTokenizer

# Special tokens have no text, and a server need not send a chunk for them. So it may count up to
# this many times the tokens that can be seen, plus a few more.
_HIDDEN_FACTOR, _SPARE_TOKENS = 2, 4
_TEMPLATE_TOKENS = 256
_RETOKENIZED_SHARE = 0.95  # Text that is decoded and encoded again can get slightly shorter.
_MIN_CUT_TOKENS = 16
_REMEMBERED_PROMPTS = 1024
_SHORT_WORD = re.compile(rb" [A-Za-z]{1,7}")


class ClaimChecker:
    """A checker of the token counts that a server reports for one engine's requests."""

    def __init__(self, tokenizer: ServerTokenizer) -> None:
        self._tokenizer = tokenizer
        self._earlier: deque[Sequence[object]] = deque(maxlen=_REMEMBERED_PROMPTS)

    async def check(self, prompt: Prompt, transcript: Transcript, as_ids: bool) -> str | None:
        """Return why the counts cannot be trusted, or None. Raise BrokenStream for a cut prompt."""
        usage = transcript.usage
        if read := usage.prompt_tokens:
            cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
            self._check_not_cut(prompt, read, cached or 0, as_ids)
            is_known = self._tokenizer.is_exact and as_source(prompt) is None
            if is_known and read > 2 * len(prompt) + _TEMPLATE_TOKENS:
                return f"The server counted {read} prompt tokens, but {len(prompt)} were sent."
        pieces = transcript.pieces
        claimed = usage.completion_tokens or sum(piece.tokens or 0 for piece in pieces)
        return await self._check_count(claimed, pieces, transcript.max_tokens) if claimed else None

    def _check_not_cut(self, prompt: Prompt, read: int, cached: int, as_ids: bool) -> None:
        sent: Sequence[object] = prompt
        if (source := as_source(prompt)) is not None:
            texts = [source] if isinstance(source, str) else [it.get("content") for it in source]
            sent = [word for text in texts if isinstance(text, str) for word in text.split()]
        # Some servers leave the cached tokens out of their count.
        if (missing := len(sent) - read - cached) > _MIN_CUT_TOKENS:
            if source is None and not self._tokenizer.is_exact:  # Punctuation may share a token.
                words = self._tokenizer.decode(self._tokenizer.encode(prompt)).split()
                missing -= len(sent) - len(words)
            elif source is None and not as_ids:
                missing -= round(len(sent) * (1 - _RETOKENIZED_SHARE))
            if missing > _MIN_CUT_TOKENS + self._longest_known_prefix(sent):
                unit = "tokens" if source is None and self._tokenizer.is_exact else "words"
                raise BrokenStream(
                    f"the server cut the prompt: it read {read} tokens, but {len(sent)} {unit} "
                    "were sent. Raise the server's context length, or use shorter prompts."
                )
        self._earlier.append(sent)

    def _longest_known_prefix(self, sent: Sequence[object]) -> int:
        """Return how much of the prompt the server may have cached from earlier requests."""
        matches = (takewhile(bool, map(operator.eq, sent, it)) for it in self._earlier)
        return max(map(sum, matches), default=0)

    async def _check_count(self, claimed: int, pieces: list[Piece], asked: int) -> str | None:
        # Count each token id, or one token per chunk without ids, except an empty last chunk.
        seen = sum(len(it.ids) if it.ids else bool(it.text or not it.is_last) for it in pieces)
        with_text = sum(bool(piece.text) for piece in pieces)
        if with_text <= claimed <= seen:
            return None
        text = "".join(piece.text for piece in pieces)
        fewest = most = len(text.split())
        factor = _HIDDEN_FACTOR if claimed <= asked else 1
        if claimed < with_text or claimed > factor * max(seen, most) + _SPARE_TOKENS:
            fewest, most = await self._count_tokens(text)
        most = max(seen, most + sum(not (it.text or it.is_last) for it in pieces))
        if claimed > factor * most + _SPARE_TOKENS:
            found = f"only about {most}"
        elif claimed + _SPARE_TOKENS < min(with_text, fewest * _RETOKENIZED_SHARE):
            found = f"about {min(with_text, fewest)} or more"
        else:
            return None
        remedy = "" if self._tokenizer.is_exact else " For an exact check, give --tokenizer."
        return f"The server counted {claimed} tokens, but its text has {found}.{remedy}"

    async def _count_tokens(self, text: str) -> tuple[int, int]:
        """Return the fewest and the most tokens that the text is likely to have."""
        if text and self._tokenizer.is_exact:
            with suppress(HarnessError):
                # In a thread, because the server's /tokenize would delay the other streams.
                ids = in_daemon_thread(lambda: self._tokenizer.encode(text))
                count = len(await asyncio.wrap_future(ids))
                return count, count
        return len(text.split()), len(_SHORT_WORD.sub(b".", text.encode()))
