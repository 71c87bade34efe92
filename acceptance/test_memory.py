import pytest

from edge_harness import Unverified


@pytest.mark.m0
@pytest.mark.memory
async def test_memory(edge_trial, edge_record):
    """With the context full, the peak is within the budget. The reservation is then returned."""
    seen = await edge_trial.check_memory()
    edge_record(seen, summary=str(seen))

    assert seen.worker_gone is not False, "The worker was not seen to exit."
    assert seen.reservation_returned is not False, (
        "The worker is gone, but its memory is still reserved."
    )
    assert not seen.overruns, (
        f"The peak is over the budget: {'; '.join(seen.overruns)}. {seen.remedy}"
    )
    if seen.why_unverified:
        raise Unverified(seen.why_unverified)
    if seen.measured.peak_bytes is None:
        raise Unverified("The worker could not report its peak memory.")
    if seen.peak_bytes is None:
        raise Unverified("Only the host's memory was measured, not the GPU's own.")
    if not seen.is_full:
        raise Unverified(f"The context was filled only to {seen.context_tokens} tokens.")
