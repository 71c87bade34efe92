from edge_harness.tasks.pipeline.timing import METRICS, time_pipeline


async def test_pipeline(edge_window, edge_trial, edge_model, edge_settings, edge_record):
    """The whole chain's times, and each stage's against running alone."""
    seen = await time_pipeline(
        edge_model, edge_trial.timed_samples, edge_settings.runs, edge_settings.warmup_runs
    )
    for name, values in seen.values.items():
        unit, better = METRICS[name]
        edge_record.metric(
            name, values, unit=unit, better=better, definition=edge_trial.fingerprint
        )
    edge_record(seen, summary=str(seen))
