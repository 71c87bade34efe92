import pytest

from edge_harness.bench.capacity import CAPACITY_METRIC, Capacity, find_capacity, request_limits


@pytest.mark.capacity
async def test_capacity(edge_window, edge_engine, edge_cell, edge_settings, edge_record):
    """Find the highest concurrency at which requests stay within the limits."""
    capacity = Capacity(edge_cell, request_limits(edge_settings.limit))
    edge_record.params["limits"] = ", ".join(sorted(limit.text for limit in capacity.limits))
    try:
        await find_capacity(edge_engine, capacity)
    finally:
        edge_record(capacity)

    runs = capacity.deciding_level.runs
    assert not runs.failures, runs.explain_failures()
    edge_record.metric(CAPACITY_METRIC, [capacity.highest_within], unit="requests", better="higher")
    # Limits apply to these samples. They are not metrics, as their concurrency varies between runs.
    edge_record.samples |= runs.samples()
