import asyncio
import json
import shutil

import numpy as np
import onnx
import pytest

from edge_harness import BadInput, WorkerError
from edge_harness.worker.wire.protocol import STREAM_WINDOW_CHUNKS

from ..support.models import CONFIG, edit_json, write_tokenizer


async def tokens(engine, prompt="Hello", max_tokens=24, **options):
    stream = await engine.submit(prompt, max_tokens=max_tokens, ignore_eos=True, **options)
    return (await stream.finish()).token_ids


async def test_events_carry_order_time_and_text(open_tiny):
    async with open_tiny() as engine:
        stream = await engine.submit("Hello", max_tokens=300, ignore_eos=True)
        events = [event async for event in stream]

    assert [event.index for event in events] == list(range(300))
    times = [event.time_s for event in events]
    assert times == sorted(set(times))
    assert len({event.received_s for event in events}) < 300, "tokens should share frames"
    assert stream.text == engine.tokenizer.decode(stream.token_ids)
    usage = stream.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.finish_reason) == (5, 300, "length")
    assert 0 < usage.device_s < usage.round_trip_s - usage.transport_s
    assert usage.transport_s > 0


async def test_end_of_text_stops_a_request_unless_ignored(open_tiny, model_copy):
    async with open_tiny() as engine:
        expected = await tokens(engine)
    config = model_copy / "genai_config.json"
    edit_json(config, lambda it: it["model"].update(eos_token_id=[expected[3]]))

    async with open_tiny(model=model_copy) as engine:
        stream = await (await engine.submit("Hello")).finish()
        assert await tokens(engine) == expected
    assert stream.token_ids == expected[: expected.index(expected[3]) + 1]
    assert stream.usage.finish_reason == "stop"


async def test_requests_beyond_the_slots_queue_and_do_not_mix(inject, open_tiny):
    inject("slow")
    prompts = ["One", "Two, which is longer", "3", "Four"]
    async with open_tiny(max_num_seqs=2) as engine:
        alone = [await tokens(engine, prompt, 100) for prompt in prompts]
        streams = [await engine.submit(each, max_tokens=100, ignore_eos=True) for each in prompts]
        status = await engine.status()
        await asyncio.gather(*(stream.finish() for stream in streams))

    assert status.waiting == [stream.id for stream in streams[2:]]
    assert [stream.token_ids for stream in streams] == alone
    assert streams[2].usage.queued_s > streams[0].usage.ttft_s


async def test_a_slow_consumer_pauses_its_own_request_only(inject, open_tiny):
    inject("chunk_for_each_token")
    async with open_tiny(max_num_seqs=2) as engine:
        unread = await engine.submit("Hello", max_tokens=500, ignore_eos=True)
        expected = await tokens(engine, max_tokens=500)
        assert (await engine.status()).running == {str(unread.id): STREAM_WINDOW_CHUNKS}
        assert (await unread.finish()).token_ids == expected


async def test_a_request_queued_behind_unread_streams_is_the_callers_fault(inject, open_tiny):
    inject("chunk_for_each_token")
    async with open_tiny(call_timeout=2) as engine:
        unread = await engine.submit("Hello", max_tokens=100, ignore_eos=True)
        with pytest.raises(BadInput, match="streams that nobody reads"):
            await tokens(engine)
        assert len((await unread.finish()).events) == 100


async def test_a_worker_that_overruns_the_window_is_stopped(inject, open_tiny):
    inject("ignores_the_window")
    async with open_tiny() as engine:
        unread = await engine.submit("Hello", max_tokens=500, ignore_eos=True)
        while engine.worker.is_usable:
            await asyncio.sleep(0.01)
        with pytest.raises(WorkerError, match="window"):
            await unread.finish()


async def test_cancel_works_while_queued_in_prefill_and_in_decode(inject, open_tiny):
    inject("slow")
    async with open_tiny(max_num_batched_tokens=1) as engine:
        expected = await tokens(engine)
        prefilling = await engine.submit([1] * 4000, max_tokens=8)
        queued = await engine.submit("Hello")
        reader = asyncio.create_task(prefilling.finish())
        await queued.cancel()
        await prefilling.cancel()
        await reader
        async with await engine.submit("Hello", max_tokens=4000, ignore_eos=True) as decoding:
            await anext(decoding)
        await decoding.cancel()  # A second cancel is harmless.

        for stream, delivered in ((queued, 0), (prefilling, 0), (decoding, 1)):
            assert [event async for event in stream] == []
            assert (len(stream.events), stream.usage.finish_reason) == (delivered, "cancelled")
        assert await tokens(engine) == expected


async def test_sampling_follows_its_seed(open_tiny):
    async with open_tiny() as engine:
        first, again, other = [await tokens(engine, temperature=1, seed=n) for n in (1, 1, 2)]
    assert first == again != other


async def test_leaving_a_stream_that_has_run_ahead_to_its_end_cancels_it(open_tiny):
    async with open_tiny() as engine:
        async with await engine.submit("Hello", max_tokens=8, ignore_eos=True) as stream:
            await anext(stream)
            while not stream.has_ended:
                await asyncio.sleep(0.01)
        await stream.finish()
    assert (stream.usage.finish_reason, stream.usage.completion_tokens) == ("cancelled", 1)


async def test_a_bad_request_is_refused_and_the_engine_goes_on(open_tiny):
    async with open_tiny(max_model_len=32) as engine:
        for prompt, options, message in [
            ("", {}, "empty"),
            ("x" * 30, {}, "--max-model-len"),
            ([9999], {}, "vocabulary"),
            ([1, "two"], {}, "must be text"),
            (b"hello", {}, "must be text"),
            (None, {}, "must be text"),
            ([{"role": "user", "text": "hello"}], {}, "content"),
            ("\udcff", {}, "not valid Unicode"),
            ("x", {"temperature": float("nan")}, "temperature must be"),
            ("x", {"max_tokens": 0}, "max_tokens must be"),
        ]:
            with pytest.raises(BadInput, match=message):
                await tokens(engine, prompt, **options)
        assert len(await tokens(engine, "x", 31)) == 31


async def test_threads_chunk_size_and_cache_kind_leave_the_tokens_alone(open_tiny, model_copy):
    (model_copy / "genai_config.json").unlink()  # What is left is laid out as Optimum does it.
    (model_copy / "config.json").write_text(json.dumps(CONFIG))
    outputs = []
    for settings in ({}, {"threads": 2}, {"max_num_batched_tokens": 7}, {"model": model_copy}):
        async with open_tiny(**settings) as engine:
            outputs.append(await tokens(engine, "A prompt of several chunks, and one"))

    assert not engine.loading.call.layout.shares_cache
    assert outputs[0] == outputs[1] == outputs[2] == outputs[3]


@pytest.mark.parametrize("shares_cache", [False, True])
async def test_a_graph_with_positions_and_logits_for_every_token(
    open_tiny, tiny_model, tmp_path, shares_cache
):
    """This graph's next token is its last position."""
    past = [f"past_key_values.{layer}.{part}" for layer in (0, 1) for part in ("key", "value")]
    present = [name.replace("past_key_values", "present") for name in past]
    helper, types = onnx.helper, onnx.TensorProto
    value = helper.make_tensor_value_info
    graph = helper.make_graph(
        [
            helper.make_node("Gather", ["table", "position_ids"], ["logits"]),
            *(helper.make_node("Identity", [a], [b]) for a, b in zip(past, present, strict=True)),
        ],
        "counter",
        [value(name, types.INT64, [1, "new"]) for name in ("input_ids", "position_ids")]
        + [value(name, types.FLOAT, [1, 2, "past", 16]) for name in past],
        [value("logits", types.FLOAT, [1, "new", 257])]
        + [value(name, types.FLOAT, [1, 2, "past", 16]) for name in present],
        [onnx.numpy_helper.from_array(np.eye(257, dtype=np.float32), "table")],
    )
    opsets = [helper.make_opsetid("", 21)]
    onnx.save(
        helper.make_model(graph, opset_imports=opsets, ir_version=10), tmp_path / "model.onnx"
    )
    config = shutil.copy(tiny_model / "genai_config.json", tmp_path / "genai_config.json")
    edit_json(config, lambda it: it["search"].update(past_present_share_buffer=shares_cache))

    async with open_tiny(model=write_tokenizer(tmp_path), max_num_batched_tokens=4) as engine:
        assert await tokens(engine, "ten tokens", 4) == [9, 10, 11, 12]
        assert await tokens(engine, "nine ones", 2) == [8, 9]
    assert engine.placement.basis == "nodes"
