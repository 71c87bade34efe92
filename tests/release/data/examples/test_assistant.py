QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


async def test_knows_paris(edge_engine, edge_record):
    """A criterion: it runs once a route, counts towards the verdict, and is recorded."""
    stream = await (await edge_engine.submit(QUESTION, max_tokens=16)).finish()
    edge_record(stream.usage, summary=stream.text)
    assert "Paris" in stream.text


async def test_first_token(edge_engine, edge_window, edge_record):
    """A benchmark: with --clean-window, `edge_window` runs it only while the host is quiet."""
    waits = []
    for _ in range(6):
        stream = await (await edge_engine.submit(QUESTION, max_tokens=1)).finish()
        waits.append(stream.usage.ttft_s)
    edge_record.metric("ttft_s", waits, unit="s", better="lower")
