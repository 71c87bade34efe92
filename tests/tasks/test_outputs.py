import numpy as np
import pytest

from edge_harness.tasks.outputs import check_outputs
from edge_harness.tasks.outputs.decisions import Ranking

SIGNAL = np.random.default_rng(0).standard_normal(1000)


def check(seen, expected, least_db=70):
    return check_outputs({"y": np.asarray(seen)}, {"y": np.asarray(expected)}, least_db)[0]


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_the_ratio_does_not_depend_on_the_scale(scale):
    seen = check(SIGNAL * scale * 1.01, SIGNAL * scale)
    assert (seen.snr_db, seen.ok) == (pytest.approx(40), False)
    assert check(SIGNAL * scale * 1.01, SIGNAL * scale, least_db=35).ok


@pytest.mark.parametrize(
    ("seen", "expected", "ok"),
    [
        ([1.0, np.nan], [1.0, 2.0], False),
        ([1.0, np.inf], [1.0, -np.inf], False),
        ([1.0, -np.inf], [1.0, -np.inf], True),
        ([1.0, np.nan], [1.0, np.nan], None),
        ([1e-9], [0.0], False),
        ([[1.0]], [1.0], False),
        ([10**9 + 1], [10**9], False),
        ([True, False], [True, True], False),
        (np.uint8([200, 99]), np.uint8([200, 100]), True),
        (np.uint8([128, 128, 128]), np.uint8([140, 116, 128]), False),
        (np.uint8([129]), np.uint8([128]), True),
        ([], [], None),
    ],
)
def test_values_that_a_ratio_cannot_check(seen, expected, ok):
    assert check(seen, expected, least_db=10).ok is ok


def test_an_output_that_only_one_graph_has_is_wrong():
    assert [each.ok for each in check_outputs({"a": SIGNAL}, {"b": SIGNAL}, 70)] == [False, False]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def rounded(values):
    return values.astype(np.float16)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("masked", [1, 30])
@pytest.mark.parametrize("least_db", [70, 35, 10])
def test_masked_logits_do_not_hide_the_others(rows, masked, least_db):
    expected, other = normal(rows, 40), normal(rows, 40, seed=1)
    expected[:, :masked] = other[:, :masked] = -1e8
    assert check(other, expected, least_db).ok is False
    assert check(expected.astype(np.float32), expected, least_db).ok


@pytest.mark.parametrize("least_db", [35, 10])
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_boxes_do_not_hide_lost_scores(least_db, axes):
    head = 1 / (1 + np.exp(-normal(1, 7, 120) + np.c_[[0, 0, 0, 0, 3, 3, 3]]))
    head[:, :4] *= 416
    lost = head * np.c_[[1, 1, 1, 1, 0, 0, 0]]
    assert check(lost.transpose(axes), head.transpose(axes), least_db).ok is False
    assert check(rounded(head).transpose(axes), head.transpose(axes), least_db).ok


@pytest.mark.parametrize(
    ("shape", "part"), [((10000, 16), "[9999, :]"), ((99, 99, 8), "[98, 98, :]")]
)
def test_one_wrong_row_of_many_is_found(shape, part):
    expected = rounded(normal(*shape))
    seen = expected.copy()
    seen.reshape(-1, shape[-1])[-1] = 0
    result = check(seen, expected, 35)
    assert (result.ok, result.snr_db > 35, result.worst_part.name) == (False, True, part)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: x,
        lambda x: np.maximum(x - 2.5, 0),
        lambda x: np.exp(5 * x) / np.exp(5 * x).sum(-1, keepdims=True),
        lambda x: 1 / (1 + np.exp(8 - 3 * x)),
    ],
    ids=["logits", "nearly dead channels", "softmax", "rare scores"],
)
@pytest.mark.parametrize("shape", [(1, 1000), (2, 2000), (500, 2), (8, 32, 64)])
@pytest.mark.parametrize(("least_db", "noise"), [(70, 1e-6), (35, 1e-3), (10, 2e-2)])
def test_honest_noise_passes_in_every_part(layer, shape, least_db, noise):
    hidden = normal(*shape)
    result = check(layer(hidden + noise * normal(*shape, seed=1)), layer(hidden), least_db)
    assert result.ok, str(result)


@pytest.mark.parametrize(("margin", "ok"), [(0.05, True), (2.0, False)])
def test_only_a_close_decision_may_change(margin, ok):
    expected = normal(1, 1000) - 100
    expected[0, :2] = -95, -95 - margin
    seen = expected.copy()
    seen[0, :2] = expected[0, 1::-1]
    assert check(seen, expected, 35).ok is ok


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int64, bool])
def test_zeros_on_both_sides_prove_nothing(dtype):
    assert check(np.zeros(8, dtype), np.zeros(8, dtype)).ok is None
    assert check(np.ones(8, dtype), np.ones(8, dtype)).ok


@pytest.mark.parametrize(
    ("indices", "ok"),
    [([3, 1, 0], True), ([1, 3, 2], False), ([1, 1, 0], False), ([1, 3, 9], False)],
)
def test_indices_may_differ_only_between_equal_scores(indices, ok):
    ranking = {"y": Ranking(np.float32([[2, 5, 1, 5]]), -1)}
    (result,) = check_outputs({"y": np.int64([indices])}, {"y": np.int64([[1, 3, 0]])}, 70, ranking)
    assert result.ok is ok
