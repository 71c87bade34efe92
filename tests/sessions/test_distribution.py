"""Next-token distributions: how a session reads them, and the divergence between two."""

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import entropy

from edge_harness.sessions.distribution import Distribution

REFERENCE, NOISE = np.random.default_rng(0).normal(0, 2, (2, 500))
OTHER = REFERENCE + NOISE / 4


def top_of(logits, count):
    values = log_softmax(logits)
    return Distribution.of_top({int(at): values[at] for at in np.argsort(-values)[:count]})


def test_the_divergence_is_that_of_the_model_from_the_reference():
    expected = entropy(softmax(REFERENCE), softmax(OTHER))
    for model in Distribution(OTHER + 7), top_of(OTHER, 500):
        assert model.divergence_from(Distribution(REFERENCE)) == pytest.approx(expected)
        assert model.top_token == OTHER.argmax()


def test_the_tokens_that_a_backend_leaves_out_count_as_one():
    top = top_of(OTHER, 8)
    p, q = (softmax(logits)[top.ids] for logits in (REFERENCE, OTHER))
    expected = entropy([*p, 1 - p.sum()], [*q, 1 - q.sum()])
    assert top.divergence_from(Distribution(REFERENCE)) == pytest.approx(expected)


def test_rounded_probabilities_of_the_same_model_have_no_divergence():
    certain = Distribution(np.array([0, -30, -200, -np.inf]))
    rounded = Distribution.of_top({0: 1e-7, 2: -3.4e38})
    assert rounded.divergence_from(certain) == pytest.approx(0, abs=1e-9)
    assert certain.divergence_from(certain) == 0


def test_a_logit_that_is_not_a_number_is_not_hidden():
    broken = Distribution(np.append(OTHER[1:], np.nan))
    assert np.isnan(broken.divergence_from(Distribution(REFERENCE)))


async def test_a_worker_predicts_the_tokens_that_it_generates(open_tiny):
    prompt = [5, 6, 7, 8, 9]
    async with open_tiny(max_num_seqs=1, max_num_batched_tokens=2) as engine:

        async def generate():
            stream = await engine.submit(prompt, max_tokens=8, ignore_eos=True)
            await stream.finish()
            return stream.token_ids

        tokens = await generate()
        predicted = await engine.distributions(prompt + tokens, len(prompt))
        assert [each.top_token for each in predicted] == tokens
        assert {len(each.scores) for each in predicted} == {257}
        assert await generate() == tokens, "the slot was not returned empty"
