"""The longer runs of the default model."""

import pytest

from edge_harness import open_engine
from tests.support.commands import harness
from tests.test_real_model import check_it_answers_a_question_and_stops

pytestmark = pytest.mark.usefixtures("users_cache")


def test_the_model_answers_a_question_and_stops_in_int4():
    check_it_answers_a_question_and_stops("int4")


async def test_a_cancel_interrupts_one_long_prefill_step():
    async with open_engine(route="ort-cpu", max_num_batched_tokens=2048) as engine:
        whole = await (await engine.submit([100] * 256, max_tokens=1)).finish()
        stream = await engine.submit([100] * 2048, max_tokens=8)
        while not (await engine.status()).running:
            pass
        await stream.cancel()

    # Without the interrupt, the step would do eight times the work of the first request.
    assert stream.usage.finish_reason == "cancelled"
    assert stream.usage.device_s < 4 * whole.usage.device_s


def test_the_model_passes_parity_in_int4():
    ran = harness("parity", "--dtype=int4", "--max-tokens=32", "--max-model-len=256")
    assert ran.records["parity"]["outcome"] == "passed", ran.stderr
