import pytest

from edge_harness import Unverified
from edge_harness.bench.soak import SOAK_UNITS, Soak, run_soak
from edge_harness.bench.sweep import CellRuns


@pytest.mark.soak
@pytest.mark.edge_benchmark(tolerates=["thermal"])  # The soak measures thermal throttling.
async def test_soak(edge_window, edge_engine, edge_cell, edge_settings, edge_record):
    """Compare the sustained speed with the initial speed, and measure memory growth."""
    edge_record.params["soak_time"] = edge_settings.soak_time
    soak = Soak(CellRuns(edge_cell))
    try:
        await run_soak(edge_engine, soak)
    finally:
        edge_record(soak)
        for name, samples in soak.samples().items():
            edge_record.metric(name, samples, unit=SOAK_UNITS[name], better="higher")

    assert not soak.runs.failures, soak.runs.explain_failures()
    if soak.runs.why_untimed:
        raise Unverified(soak.runs.why_untimed)
