import pytest

from edge_harness import Unverified


@pytest.mark.m0
@pytest.mark.placement
async def test_placement(edge_trial, edge_settings, edge_record):
    """Enough of the work in each part of the model ran on the device."""
    seen = await edge_trial.check_placement()
    edge_record(seen, summary=str(seen))

    for part, reason in seen.not_run.items():
        raise AssertionError(f"{part.capitalize()} did not run. {reason}")
    for part, placement in seen.parts.items():
        least = seen.minimums.get(part, edge_settings.min_placement)
        passes = placement.fraction is None or placement.is_at_least(least)
        assert passes, f"Too little of {part} ran on the device: under --min-placement ({least:g})."
    for part, placement in seen.parts.items():
        if placement.fraction is None:
            raise Unverified(f"The placement of {part} was {placement}.")
