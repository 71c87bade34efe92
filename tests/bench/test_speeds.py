import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_harness.bench.fresh_prompts import FreshPrompts
from edge_harness.bench.speeds import Batch, Timeline, samples_of


def request(first_s=0.2, tokens=101, tok_s=50, first_chunk=1):
    times = [first_s] * first_chunk + [first_s + n / tok_s for n in range(1, tokens)]
    return Timeline(0, 0.01, times, prompt_tokens=100)


@pytest.mark.parametrize("first_chunk", [1, 4])
def test_a_steady_request_gives_its_own_speed_in_every_metric(first_chunk):
    one = request(first_chunk=first_chunk)
    samples = samples_of([Batch([one], joules=len(one.token_s) / 2)])
    assert samples.pop("itl_s") == pytest.approx([0.02] * 100)
    assert {name: value for name, (value,) in samples.items()} == pytest.approx(
        {
            "ttfr_s": 0.01,
            "ttft_s": 0.2,
            "decode_tok_s": 50,
            "total_decode_tok_s": 50,
            "peak_tok_s": 50,
            "prefill_tok_s": 500,
            "energy_j_per_token": 0.5,
        }
    )


def test_totals_are_over_the_run_and_not_sums_of_rates():
    samples = samples_of([Batch([request(0.5), request(1.5)])], sent_before=25)
    assert samples["decode_tok_s"] == pytest.approx([50, 50])
    assert samples["total_decode_tok_s"] == pytest.approx([200 / 3])
    assert samples["peak_tok_s"] == [100]
    assert samples["prefill_tok_s"] == pytest.approx([2 * 75 / 1.5])


def test_what_was_not_measured_is_absent():
    assert set(samples_of([Batch([request(tokens=1)], joules=0)])) == {
        *("ttfr_s", "ttft_s", "prefill_tok_s")
    }
    assert "total_decode_tok_s" not in samples_of([Batch([request()], ["it broke"])])
    assert samples_of([Batch([], ["it broke"])]) == {}


PROMPTS = FreshPrompts(lambda text: list(text.encode()))


@given(st.lists(st.integers(1, 3000), max_size=8))
def test_prompts_have_their_exact_length_and_differ_from_the_first_token(lengths):
    prompts = [PROMPTS.take(length) for length in lengths]
    assert list(map(len, prompts)) == lengths
    assert len({prompt[0] for prompt in prompts}) == len(prompts)


@pytest.mark.parametrize(
    ("wait_s", "tok_s", "buffered"), [(2.5, 2500, True), (100, 50, False), (0.2, 5000, False)]
)
def test_a_burst_differs_from_a_long_prefill_and_from_a_fast_server(wait_s, tok_s, buffered):
    times = [wait_s + number / tok_s for number in range(128)]
    assert Timeline(0, 0, times, 8).was_buffered is buffered
