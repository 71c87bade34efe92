"""Record each PyTorch operator of a step, with its device and its multiply-adds."""

import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...wire.evidence import Operator, Trace

_FALLBACK = re.compile(r"operator '(?:\w+::)?(\w+)[\w.]*'.* will fall back to run on the CPU", re.S)
_HEAVY = re.compile(r"(^|_|b|add)mm($|_)|gemm|matmul|linear|conv(?!ert)|att(e)?n|moe|lstm|gru|rnn")
_NOT_WORK = re.compile(r"metadata|cache|^empty")


def _product(left: int) -> Callable[..., int]:
    return lambda output, *args: output.numel() * args[left].shape[-1]


def _convolution(output: Any, image: Any, weight: Any, *options: Any) -> int:
    transposed = options[4]
    return int((image if transposed else output).numel() * math.prod(weight.shape[1:]))


def _attention(output: Any, query: Any, key: Any, *_: Any) -> int:
    return int((query.numel() + output.numel()) * key.shape[-2])


_COSTS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "matmul", "linear"), _product(left=0)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _product(left=1)),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
}


class OperatorTrace(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.operators: list[Operator] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # Only the parts of a composite operator can fall back, so trace the parts.
            result = op.decompose(*args, **kwargs) if hasattr(op, "decompose") else NotImplemented
        if result is not NotImplemented:
            return result
        result = op(*args, **kwargs)
        tensors = [it for it in tree_leaves((args, kwargs, result)) if torch.is_tensor(it)]
        if tensors and not getattr(op, "is_view", False):
            name = op.__name__.partition(".")[0]
            # A GPU's operator may take a scalar or an index from the CPU, but never the reverse.
            kinds = {tensor.device.type for tensor in tensors} - {"cpu"} or {"cpu"}
            dtype = str(tensors[0].dtype).removeprefix("torch.")
            work = _multiply_adds(name, tree_leaves(result)[:1], args)
            self.operators.append(Operator(name, min(kinds), work, dtype))
        return result


def _multiply_adds(name: str, outputs: list[Any], args: Any) -> int | None:
    """Return the operator's multiply-adds, or None for a heavy operator with no cost formula."""
    cost = _attention if name.startswith("_scaled_dot_product") else _COSTS.get(name)
    if cost:
        return int(cost(outputs[0], *args))
    return None if _is_heavy(name) else 0


def _is_heavy(name: str) -> bool:
    return name in _COSTS or bool(_HEAVY.search(name) and not _NOT_WORK.search(name))


@contextmanager
def observing() -> Iterator[tuple[OperatorTrace, Trace]]:
    """Yield a trace to enter around the step, and evidence that is complete after this block.

    DirectML copies the result of a CPU fallback back to the GPU, so only a warning reveals the
    fallback. DirectML warns once per operator, so this block must also contain everything that runs
    before the step.
    """
    trace = OperatorTrace()
    evidence = Trace(trace.operators)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield trace, evidence
    named = {found[1] for each in caught if (found := _FALLBACK.search(str(each.message)))}
    evidence.fallbacks = {name: _is_heavy(name) for name in named}
