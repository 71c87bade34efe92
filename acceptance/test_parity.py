import pytest

from edge_harness import Unverified


@pytest.mark.m0
@pytest.mark.parity
async def test_parity(edge_trial, edge_record):
    """The outputs agree with the plain runtime's and with the reference's."""
    seen = await edge_trial.check_parity()
    edge_record(seen, summary=str(seen))
    for it in seen.metrics():
        edge_record.metric(
            it.name, [it.value], unit=it.unit, better=it.better, definition=it.definition
        )
    if seen.has_wrong_values:
        edge_record(diagnose=await edge_trial.failure_hints())

    for against, output in seen.output_checks():
        assert output.ok is not False, f"An output is out of bounds against {against}. {output}"
    assert not seen.text_faults(), " ".join(seen.text_faults())
    assert not seen.divergences(), f"The plain runtime differs on {seen.divergences()[0]}"
    assert not seen.breaches(), " ".join(seen.breaches())
    if seen.unverified:
        raise Unverified(" ".join(seen.unverified))
