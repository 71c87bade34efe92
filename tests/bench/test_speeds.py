import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_harness.bench.speeds import Batch, Timeline, samples_of
from edge_harness.tasks.text.fresh_prompts import FreshPrompts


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
    assert samples["peak_tok_s"] == pytest.approx([100])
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


@pytest.mark.parametrize("tok_s", [0.5, 5.1, 12.3, 100, 2000])
@pytest.mark.parametrize("concurrency", [1, 3])
def test_the_peak_of_a_steady_stream_is_its_rate(tok_s, concurrency):
    requests = [request(0.2 + n / 1000, 4000, tok_s) for n in range(concurrency)]
    assert samples_of([Batch(requests)])["peak_tok_s"] == pytest.approx([tok_s * concurrency])


@pytest.mark.parametrize("per_read", [2, 8, 24])
def test_tokens_that_arrive_together_do_not_raise_the_peak(per_read):
    times = [0.1] + [0.1 + (n // per_read + 1) * per_read / 100 + n * 1e-6 for n in range(480)]
    peak = samples_of([Batch([Timeline(0, 0, times, 8)])])["peak_tok_s"]
    assert peak == pytest.approx([100], rel=0.001)


def test_a_faster_second_is_the_peak():
    times = [n / 10 for n in range(1, 31)] + [3 + n / 40 for n in range(1, 61)]
    assert samples_of([Batch([Timeline(0, 0, times, 8)])])["peak_tok_s"] == pytest.approx([40])
