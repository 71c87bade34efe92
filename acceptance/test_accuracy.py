import pytest

from edge_harness import Unverified


@pytest.mark.m0
@pytest.mark.accuracy
async def test_accuracy(edge_trial, edge_record):
    """The model is shown to keep enough of the reference's score on the user's samples."""
    seen = await edge_trial.check_accuracy()
    edge_record(seen, summary=str(seen))
    for name, (value, better) in seen.metrics.items():
        edge_record.metric(name, [value], unit="ratio", better=better, definition=seen.data)
    if seen.is_too_low:
        edge_record(diagnose=await edge_trial.failure_hints())

    assert not seen.is_too_low, (
        f"The model keeps under --min-accuracy ({seen.min_accuracy:g}) of the reference's score."
    )
    if seen.doubt:
        raise Unverified(seen.doubt)
