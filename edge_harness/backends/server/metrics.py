"""A server's load, from its Prometheus page: vLLM's, llama.cpp's or SGLang's."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from prometheus_client.parser import text_string_to_metric_families

from ...errors import BadInput, HarnessError

_NAMES = {
    "vllm": {
        "num_requests_running": "running",
        "num_requests_waiting": "waiting",
        "generation_tokens_total": "generated",
        "prompt_tokens_total": "prompt_tokens",
        "num_preemptions_total": "preemptions",
        "spec_decode_num_drafts_total": "drafts",
        "spec_decode_num_draft_tokens_total": "draft_tokens",
        "spec_decode_num_accepted_tokens_total": "accepted_tokens",
        "spec_decode_num_accepted_tokens_per_pos_total": "accepted_by_position",
    },
    "llamacpp": {
        "requests_processing": "running",
        "requests_deferred": "waiting",
        "tokens_predicted_total": "generated",
        "prompt_tokens_total": "prompt_tokens",
        "n_decode_total": "steps",
    },
    "sglang": {
        "num_running_reqs": "running",
        "num_queue_reqs": "waiting",
        "generation_tokens_total": "generated",
        "prompt_tokens_total": "prompt_tokens",
        "num_retracted_requests_total": "preemptions",
    },
}
_GAUGES = ("running", "waiting")
_COUNTERS = (
    *("generated", "prompt_tokens", "steps", "preemptions"),
    *("drafts", "draft_tokens", "accepted_tokens"),
)

# vLLM's page has 66 kB, and the library's parser is slow: it gets only the lines that matter.
# Some exporters write "_" for the ":" in a name.
_ANY_NAME = "|".join(f"{family}[:_](?:{'|'.join(names)})" for family, names in _NAMES.items())
_LINE = re.compile(rf"\n[ \t]*((?:{_ANY_NAME})[{{ \t][^\r\n]*)")


class UnknownMetrics(BadInput):
    """The page is not that of a server whose gauges are known."""


class MetricsUnreadable(HarnessError):
    """The page did not come, or a figure on it is no count."""

    code = "metrics_unreadable"


@dataclass(frozen=True)
class Speculation:
    drafts: int
    draft_tokens: int
    accepted_tokens: int
    accepted_by_position: list[int]
    acceptance_length: float
    """The tokens that a draft yields, with the one that the model adds itself."""
    acceptance_rate: float | None


@dataclass(frozen=True)
class ServerLoad:
    """One reading, summed over the server's engines. A counter that it lacks is None."""

    family: str
    running: int
    waiting: int
    generated: int | None = None
    """Only vLLM's is live. llama.cpp adds a request's tokens at its end, if its client stayed."""
    prompt_tokens: int | None = None
    """llama.cpp leaves out those that it had cached."""
    steps: int | None = None
    """llama.cpp's decode calls, prefill included. It is live."""
    preemptions: int | None = None
    drafts: int | None = None
    draft_tokens: int | None = None
    accepted_tokens: int | None = None
    accepted_by_position: Mapping[int, int] = field(default_factory=dict)

    @property
    def requests(self) -> int:
        return self.running + self.waiting

    def fell_since(self, earlier: Self) -> list[str]:
        """The counters that went down or vanished, as they do when a server restarts."""
        pairs = {name: (getattr(earlier, name), getattr(self, name)) for name in _COUNTERS}
        return [name for name, (then, now) in pairs.items() if (now or 0) < (then or 0)]

    def gain_since(self, earlier: Self, counter: str) -> int | None:
        """SGLang shows a counter only once it has counted, so an absent one starts from 0."""
        now: int | None = getattr(self, counter)
        return None if now is None else now - (getattr(earlier, counter) or 0)

    def speculation_since(self, earlier: Self) -> Speculation | None:
        """None if nothing was drafted in between, or if the server restarted."""
        drafts = self.gain_since(earlier, "drafts")
        accepted = self.gain_since(earlier, "accepted_tokens")
        if not drafts or accepted is None or self.fell_since(earlier):
            return None
        drafted = self.gain_since(earlier, "draft_tokens") or 0
        by_position = [
            count - earlier.accepted_by_position.get(position, 0)
            for position, count in sorted(self.accepted_by_position.items())
        ]
        rate = accepted / drafted if drafted else None
        return Speculation(drafts, drafted, accepted, by_position, 1 + accepted / drafts, rate)


def parse_load(page: str, source: str = "The metrics page") -> ServerLoad:
    lines = _LINE.findall("\n" + page.removeprefix("\N{BYTE ORDER MARK}"))
    totals: dict[str, int] = defaultdict(int)
    by_position: dict[int, int] = defaultdict(int)
    families = set()
    for line in lines:
        try:
            family, meaning, labels, count = _read_line(line)
            if meaning == "accepted_by_position":
                by_position[int(labels["position"])] += count
            elif not (meaning in _GAUGES and labels.get("priority")):  # SGLang's parts of a total.
                totals[meaning] += count
        except (ValueError, LookupError):
            raise MetricsUnreadable(f"{source} has a line that is no count: {line:.200}") from None
        families.add(family)
    if "running" not in totals:
        raise UnknownMetrics(
            f"{source} has none of the known gauges: {_known_gauges()}. "
            "Give the page of a vLLM, llama.cpp or SGLang server as --metrics-url."
        )
    totals.setdefault("waiting", 0)
    return ServerLoad("+".join(sorted(families)), **totals, accepted_by_position=dict(by_position))


def _read_line(line: str) -> tuple[str, str, dict[str, str], int]:
    (metric,) = text_string_to_metric_families(line)
    sample = metric.samples[0]
    if not math.isfinite(sample.value) or sample.value < 0:
        raise ValueError(sample.value)
    family, name = re.split("[:_]", sample.name, maxsplit=1)
    return family, _NAMES[family][name], sample.labels, math.ceil(sample.value)


def _known_gauges() -> str:
    return "; ".join(
        " and ".join(f"{family}:{name}" for name, meaning in names.items() if meaning in _GAUGES)
        for family, names in _NAMES.items()
    )
