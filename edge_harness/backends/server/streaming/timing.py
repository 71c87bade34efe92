"""Estimate when each token arrived, even if a server's chunks have no token counts."""

import statistics
from collections.abc import Sequence
from itertools import accumulate, pairwise

from .events import Piece

Arrival = tuple[float, int]
"""A time, and the number of tokens that arrived at that time."""

_BURST_CHUNKS, _BURST_TOKENS, _BURST_PER_S = 8, 16, 1000
_BURST_WAIT_S, _BURST_SHARE = 0.1, 0.05
_BURST_SPEEDUP, _HELD_S, _STEP_S = 4, 0.05, 0.005


def arrivals(pieces: Sequence[Piece], total: int | None) -> list[Arrival]:
    """Return when the tokens arrived. `total` is the token count in the server's final usage."""
    counted = [(piece.time_s, piece.tokens) for piece in pieces if piece.tokens]
    if len(counted) == len(pieces) or sum(tokens for _, tokens in counted) == total:
        return counted
    kept = _with_tokens(pieces, total)
    if total is None or total == len(kept) or not kept:
        return [(piece.time_s, piece.tokens or 1) for piece in kept]
    shares = zip(kept, _distribute(total, [len(piece.text) for piece in kept]), strict=True)
    return [(piece.time_s, tokens) for piece, tokens in shares if tokens]


def decode_rate(arrived: Sequence[Arrival]) -> float | None:
    """Return the tokens per second after the first chunk.

    The first chunk's tokens are left out, because they were generated before the clock started.
    """
    span_s = arrived[-1][0] - arrived[0][0] if arrived else 0
    return sum(tokens for _, tokens in arrived[1:]) / span_s if span_s > 0 else None


def was_buffered(arrived: Sequence[Arrival]) -> bool:
    """Return whether the answer, or its start, arrived at once after a wait.

    A buffering proxy causes this. The times then show the proxy's speed, not the server's.
    """
    if not arrived or (first_s := arrived[0][0]) < _BURST_WAIT_S:
        return False
    tokens, last_s = sum(count for _, count in arrived), arrived[-1][0]
    is_sudden = last_s - first_s < min(tokens / _BURST_PER_S, first_s * _BURST_SHARE)
    if is_sudden and tokens >= _BURST_TOKENS:
        return True
    # A pause after the first chunk shows real decoding. Speculative decoding also sends bursts.
    if len(arrived) > 1 and arrived[1][0] - first_s > _STEP_S:
        return False
    # A burst can take several reads. Compare each possible burst with the chunks after it.
    for chunks in range(_BURST_CHUNKS, len(arrived)):
        burst_s = arrived[chunks - 1][0] - first_s
        if burst_s >= chunks / _BURST_PER_S:
            continue
        expected_s = chunks * (last_s - first_s - burst_s) / (len(arrived) - chunks)
        if expected_s > max(_BURST_SPEEDUP * burst_s, _HELD_S):
            return True
    return False


def spread(since_s: float, until_s: float, tokens: int) -> list[float]:
    """Return a time for each token of a chunk, evenly spaced from `since_s` to `until_s`."""
    step_s = (until_s - since_s) / tokens
    return [until_s - step_s * back for back in range(tokens - 1, -1, -1)]


def token_times(arrived: Sequence[Arrival]) -> list[float]:
    times = [arrived[0][0]] * arrived[0][1] if arrived else []
    for (since_s, _), (until_s, tokens) in pairwise(arrived):
        times += (until_s,) if tokens == 1 else spread(since_s, until_s, tokens)
    return times


def _with_tokens(pieces: Sequence[Piece], total: int | None) -> list[Piece]:
    """Return the pieces that contain tokens.

    A piece without text is either part of a character, or an opening or closing chunk with no
    token.
    """
    certain = [at for at, piece in enumerate(pieces) if piece.text or piece.tokens]
    if total is None or total <= len(certain):
        return [pieces[at] for at in certain]
    first = certain[0] if certain else 0
    end = len(pieces) - (pieces[-1].is_last and len(pieces) - 1 not in certain[-1:])
    inner, edges = range(first, end), [*range(first), *range(end, len(pieces))]
    missing = total - len(inner)
    if missing < 0:  # Some empty pieces are keep-alives, and they cannot be identified.
        return [pieces[at] for at in certain]
    if not 0 < missing <= len(edges):
        return [pieces[at] for at in inner]
    gaps = [later.time_s - piece.time_s for piece, later in pairwise(pieces)] or [0.0]
    usual_s = statistics.median(gaps)
    edges.sort(key=lambda at: abs(gaps[at if at < first else at - 1] - usual_s))
    return [pieces[at] for at in sorted([*inner, *edges[:missing]])]


def _distribute(total: int, lengths: list[int]) -> list[int]:
    """Divide `total` tokens among texts of these lengths.

    The split is even if possible. Otherwise the longer texts get the extra tokens.
    """
    if total % len(lengths) == 0:
        return [total // len(lengths)] * len(lengths)
    each = int(total > len(lengths))
    weights = [max(length - each * sum(lengths) / total, 0) for length in lengths]
    weights = weights if any(weights) else [1.0] * len(lengths)
    scale = (total - each * len(lengths)) / sum(weights)
    marks = [0, *(round(weight * scale) for weight in accumulate(weights))]
    return [each + later - mark for mark, later in pairwise(marks)]
