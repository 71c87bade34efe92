import pytest

from edge_harness import Unverified
from edge_harness.tasks.text.cancellation import cancel_midway


@pytest.mark.m0
@pytest.mark.cancellation
async def test_cancellation(edge_engine, edge_trial, edge_record):
    """A cancelled request is seen to stop and to free its slot, and harms no other request."""
    seen = await cancel_midway(edge_engine, after_events=8, log=edge_trial.situations)
    edge_record(seen, summary=str(seen))

    assert seen.late_tokens == 0, f"{seen.late_tokens} tokens arrived after the cancel."
    assert seen.stop_s is not None, "The request still held its slot after --cancel-timeout."
    assert seen.stopped_short, "The backend kept generating after the cancel."
    assert seen.went_idle, f"With no request left, the backend uses {seen.idle_cores:.1f} cores."
    assert not seen.kv_left_in_use, f"{seen.kv_left_in_use:.1%} of the KV cache was not freed."
    assert seen.neighbour.is_complete, f"The cancel harmed another request: {seen.neighbour}"
    assert seen.next_request.is_complete, f"The next request did not work: {seen.next_request}"
    assert not seen.changed_requests, (
        f"Tokens differ from those of the same prompt alone: {' and '.join(seen.changed_requests)}."
    )


class TestVoice:
    @pytest.mark.m0
    @pytest.mark.cancellation
    async def test_cancellation(self, edge_model, edge_trial, edge_record):
        """A cancelled voice is seen to stop, and speaks the next text as it did before."""
        seen = await edge_trial.check_cancellation()
        edge_record(seen, summary=str(seen))

        assert seen.stop_s is not None, "The voice did not stop within --cancel-timeout."
        assert not seen.keeps_working, f"After the cancel, it uses {seen.idle_cores:.1f} cores."
        assert not seen.next_request_problem, (
            f"The next request failed: {seen.next_request_problem}"
        )


class TestPipeline:
    @pytest.mark.m0
    @pytest.mark.cancellation
    async def test_cancellation(self, edge_trial, edge_record):
        """A cancel stops every stage and leaves nothing behind. So does the death of a stage."""
        seen = await edge_trial.check_cancellation()
        edge_record(seen, summary=str(seen))

        assert not seen.still_working, " ".join(seen.still_working)
        assert not seen.leaks, " ".join(seen.leaks)
        assert not seen.after_the_kill, (
            f'After stage "{seen.killed}" was killed, {" and ".join(seen.after_the_kill)}.'
        )
        if seen.unverified:
            raise Unverified(" ".join(seen.unverified))
