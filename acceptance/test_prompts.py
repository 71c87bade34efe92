import pytest

from edge_harness import Unverified
from edge_harness.tasks.text.prompts import REQUIRED_TOKENS


@pytest.mark.m0
@pytest.mark.prompts
async def test_prompts(edge_trial, edge_record):
    """Each of twelve prompts streams at least 128 greedy tokens, with end-of-text ignored."""
    seen = await edge_trial.generations()
    edge_record(seen, summary=str(seen))

    assert not seen.cut_short(), f"Fewer than {seen.asked_tokens} tokens came: {seen.cut_short()}"
    if seen.too_long:
        needed = max(seen.too_long.values())
        raise Unverified(f"Not run: {', '.join(seen.too_long)}. Raise --max-model-len to {needed}.")
    if doubts := seen.doubts():
        raise Unverified(" ".join(doubts))
    if seen.asked_tokens < REQUIRED_TOKENS:
        raise Unverified(f"This takes {REQUIRED_TOKENS} tokens a prompt. Raise --max-tokens.")
