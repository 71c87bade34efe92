from edge_harness.tasks.inference.timing import describe_timings, time_answers


async def test_inference(edge_window, edge_trial, edge_model, edge_record):
    """Latency and throughput on pictures, texts or audio, with one request at a time."""
    timings = await time_answers(edge_model, edge_trial.timed_samples)
    metrics = {**edge_trial.task.benchmark_metrics, "model_s": ("s", "lower")}
    for name, values in timings.items():
        unit, better = metrics[name]
        data = edge_trial.loader.fingerprint
        edge_record.metric(name, values, unit=unit, better=better, definition=data)
    edge_record(summary=describe_timings(timings))
