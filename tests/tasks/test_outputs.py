import numpy as np
import pytest

from edge_harness.tasks.outputs import check_outputs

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
