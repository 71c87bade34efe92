import pytest

from edge_harness import Unverified
from edge_harness.tasks.text.parity import check_parity


@pytest.mark.m0
@pytest.mark.parity
async def test_parity(edge_trial, edge_record):
    """The probe's outputs and the tokens agree with the plain runtime and with the source model."""
    seen = await check_parity(edge_trial)
    edge_record(seen, summary=str(seen))

    for against, output in seen.probe_outputs():
        assert output.ok is not False, f"The probe is out of bounds against {against}. {output}"
    assert not seen.divergences(), f"The plain runtime differs on {seen.divergences()[0]}"
    for agreement in seen.agreements():
        breaches = agreement.breaches()
        assert not breaches, f"Out of bounds against {agreement.judge}: {'; '.join(breaches)}."
    if seen.unverified:
        raise Unverified(" ".join(seen.unverified))
