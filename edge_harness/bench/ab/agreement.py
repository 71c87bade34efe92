"""Check whether the two sides gave the same outputs."""

from collections.abc import Iterator
from itertools import zip_longest

from ...tasks.outputs import OutputCheck, check_outputs
from ...tasks.workload import Outputs

_SHOWN_CHARACTERS = 30


def check_agreement(a: Outputs, b: Outputs, least_snr_db: float) -> Iterator[OutputCheck]:
    """Compare B's outputs with A's: texts exactly, and tensors within `least_snr_db`."""
    texts = [{name: it for name, it in side.items() if isinstance(it, str)} for side in (a, b)]
    for name in {**texts[0], **texts[1]}:
        yield _check_text(name, texts[0].get(name, ""), texts[1].get(name, ""))
    tensors = [{key: it for key, it in side.items() if not isinstance(it, str)} for side in (a, b)]
    yield from check_outputs(tensors[1], tensors[0], least_snr_db)


def _check_text(name: str, a: str, b: str) -> OutputCheck:
    if not (a or b):
        return OutputCheck(name, None, reason="both texts are empty")
    if a == b:
        return OutputCheck(name, True)
    same = next(at for at, (x, y) in enumerate(zip_longest(a, b)) if x != y)
    a, b = (text[same : same + _SHOWN_CHARACTERS] for text in (a, b))
    return OutputCheck(name, False, reason=f"after {same} characters, A has {a!r} and B has {b!r}")
