import pytest

from edge_harness.bench.soak import Soak, hold_load
from edge_harness.bench.sweep import CellRuns


@pytest.mark.soak
@pytest.mark.edge_benchmark(tolerates=["thermal"])  # Its effect is what this measures.
async def test_soak(edge_window, edge_engine, edge_cell, edge_settings, edge_record):
    """The sustained speed against the initial one, and the growth of memory."""
    edge_record.params["soak_time"] = edge_settings.soak_time
    soak = Soak(CellRuns(edge_cell))
    try:
        await hold_load(edge_engine, soak)
    finally:
        edge_record(soak)
        for name, samples in soak.samples().items():
            edge_record.metric(name, samples, unit="tok/s", better="higher")

    assert not soak.runs.failures, soak.runs.explain_failures()
