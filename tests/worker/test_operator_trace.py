import warnings

import pytest
import torch

from edge_harness.worker.runtimes.pytorch.operator_trace import observing

FALLBACK = (
    "The operator 'aten::{}' is not currently supported on the DML backend and will fall back to "
    "run on the CPU. This may have performance implications."
)


def traced(step):
    with observing() as (trace, evidence), torch.no_grad(), trace:
        step()
    return evidence


@pytest.mark.parametrize(
    ("module", "shape", "multiply_adds"),
    [
        (torch.nn.Linear(8, 5), (2, 3, 8), 2 * 3 * 8 * 5),
        (torch.nn.Linear(8, 5, bias=False), (8,), 8 * 5),
        (torch.nn.Conv2d(4, 6, 3, groups=2), (1, 4, 5, 5), 6 * 3 * 3 * 2 * 9),
        (torch.nn.ConvTranspose1d(2, 3, 4), (1, 2, 5), 2 * 5 * 3 * 4),
        (lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x), (1, 2, 4, 8), 512),
        (torch.nn.LayerNorm(8), (2, 8), 0),
    ],
)
def test_operators_are_weighed_by_their_real_shapes(module, shape, multiply_adds):
    operators = traced(lambda: module(torch.ones(shape))).operators

    assert sum(each.multiply_adds for each in operators) == multiply_adds
    assert {each.device for each in operators} == {"cpu"}


def test_each_operator_has_the_device_of_its_tensors():
    here, there = torch.ones(2, 2), torch.ones(2, 2, device="meta")
    operators = traced(lambda: (here @ here, there @ there, there * torch.tensor(2))).operators

    seen = [(each.op, each.device) for each in operators if each.op in ("mm", "mul")]
    assert seen == [("mm", "cpu"), ("mm", "meta"), ("mul", "meta")]


def test_a_product_that_cannot_be_counted_is_not_free():
    square = torch.ones(32, 32, dtype=torch.int8)
    (operator,) = traced(lambda: torch._int_mm(square, square)).operators
    assert operator.multiply_adds is None


def test_directml_s_warnings_name_what_fell_back():
    def step():
        for text in (FALLBACK.format("addmm.out"), FALLBACK.format("sgn.out"), "Something else."):
            warnings.warn(text, stacklevel=1)

    assert traced(step).fallbacks == {"addmm": True, "sgn": False}
