from edge_harness import Unverified
from edge_harness.bench.speeds import METRICS
from edge_harness.bench.sweep import CellRuns, run_cell


async def test_sweep(edge_window, edge_engine, edge_cell, edge_record):
    """Latency and speed at one prompt length, context depth and concurrency."""
    runs = CellRuns(edge_cell)
    try:
        await run_cell(edge_engine, runs)
    finally:  # A dirty window cancels the cell. Its record still shows the runs that had ended.
        edge_record(runs)
        for name, samples in runs.samples().items():
            unit, better = METRICS[name]
            meters = " + ".join(runs.energy_sources) if name.startswith("energy") else None
            edge_record.metric(name, samples, unit=unit, better=better, definition=meters)

    assert not runs.failures, runs.explain_failures()
    if runs.why_untimed:
        raise Unverified(runs.why_untimed)
