import pytest

from edge_harness import Unverified
from edge_harness.tasks.text.chats import text_faults
from edge_harness.tasks.text.prompts import REQUIRED_TOKENS


@pytest.mark.m0
@pytest.mark.prompts
async def test_prompts(edge_trial, edge_record):
    """Each of twelve prompts streams at least 128 greedy tokens, with end-of-text ignored."""
    seen = await edge_trial.generations()
    edge_record(seen, summary=str(seen))

    assert not seen.cut_short(), f"Fewer than {seen.asked_tokens} tokens for {seen.cut_short()}"
    faults = text_faults(seen, await edge_trial.chats())
    assert not faults, " ".join(faults)
    if seen.too_long:
        needed = max(seen.too_long.values())
        raise Unverified(f"Not run: {', '.join(seen.too_long)}. Raise --max-model-len to {needed}.")
    if reasons := seen.unverified_reasons():
        raise Unverified(" ".join(reasons))
    if seen.asked_tokens < REQUIRED_TOKENS:
        raise Unverified(f"Each prompt needs {REQUIRED_TOKENS} tokens. Raise --max-tokens.")


class TestPipeline:
    @pytest.mark.m0
    @pytest.mark.prompts
    async def test_prompts(self, edge_trial, edge_record):
        """Every stage answers each sample, and a slow consumer holds the stages back."""
        seen = await edge_trial.answers()
        edge_record(seen, summary=str(seen))
        assert not seen.faults(), " ".join(seen.faults())

        slow = await edge_trial.check_slow_consumer()
        edge_record(slow_consumer=slow, summary=f"{seen}\n{slow}")
        assert not slow.faults, " ".join(slow.faults)
