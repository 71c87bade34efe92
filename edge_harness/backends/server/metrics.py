"""Read the load of a vLLM, llama.cpp, SGLang or Lemonade server from its Prometheus page."""

import math
import re
from collections import defaultdict
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from ...config.address import parse_url, server_root, shown, under
from ...errors import BadInput
from ...sessions.activity import Activity, ActivityUnreadable
from .http import fetch, quoted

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
        "realtime_tokens_total": "steps",
        "num_retracted_requests_total": "preemptions",
    },
}
# Lemonade has no request gauges of its own. It republishes those of the llama-servers that it runs.
_NAMES["lemonade"] = {f"llamacpp_{name}": meaning for name, meaning in _NAMES["llamacpp"].items()}
# SGLang's ranks that differ only in these labels serve the same requests, so they count once.
_SHARED_RANKS = ("tp_rank", "pp_rank", "moe_ep_rank")
_GAUGES = ("running", "waiting")
# vLLM's page is 66 kB and the Prometheus parser is slow, so only the needed lines are parsed.
# Some exporters write "_" for the ":" in a name.
_ANY_NAME = "|".join(f"{family}[:_](?:{'|'.join(names)})" for family, names in _NAMES.items())
_LINE = re.compile(rf"\n[ \t]*((?:{_ANY_NAME})[{{ \t][^\r\n]*)")


class UnknownMetrics(ActivityUnreadable, BadInput):
    """A metrics page that has none of the known gauges."""

    code = BadInput.code


class MetricsPage:
    """A server's Prometheus page: `metrics_url`, or else the `/metrics` of `url`."""

    def __init__(self, url: str | None, metrics_url: str | None = None) -> None:
        self._root = server_root(url) if url else None
        if metrics_url:
            page = parse_url(metrics_url, "--metrics-url")
            self._url = under(page, "metrics") if page.path == "/" else page
        else:
            assert self._root
            self._url = under(self._root, "metrics")

    async def read(self, timeout_s: float = 10.0) -> Activity:
        """Fetch and parse the page, or raise ActivityUnreadable."""
        url, address = self._url, shown(self._url)
        try:
            status, page = await fetch(url, timeout_s, key_for=self._root)
            if status in (301, 302, 307, 308):  # A mounted page redirects /metrics to /metrics/.
                url = url.with_path(f"{url.path.rstrip('/')}/").with_query(url.query)
                status, page = await fetch(url, timeout_s, key_for=self._root)
            if status != 200:
                raise OSError(f"HTTP {status}")
        except OSError as error:
            raise ActivityUnreadable(
                f"{address} cannot be read ({error})",
                "Start llama-server with --metrics, or SGLang with --enable-metrics. If the page "
                "has another address, give it as --metrics-url.",
            ) from None
        return parse_load(page.decode(errors="replace"), address)


def parse_load(page: str, source: str = "The metrics page") -> Activity:
    lines = _LINE.findall("\n" + page.removeprefix("\N{BYTE ORDER MARK}"))
    series: dict[tuple[str, frozenset[tuple[str, str]]], int] = defaultdict(int)
    by_position: dict[int, int] = defaultdict(int)
    family = None
    for line in lines:
        try:
            family, meaning, labels, count = _read_line(line)
            if meaning == "accepted_by_position":
                by_position[int(labels["position"])] += count
            elif _is_counted(meaning, labels):
                key = meaning, frozenset(it for it in labels.items() if it[0] not in _SHARED_RANKS)
                is_copy = "tp_rank" in labels
                series[key] = max(series[key], count) if is_copy else series[key] + count
        except (ValueError, LookupError):
            problem = f"{source} has an invalid count: {quoted(line):.200}"
            raise ActivityUnreadable(problem) from None
    totals: dict[str, Any] = defaultdict(int)
    for (meaning, _), count in series.items():
        totals[meaning] += count
    if "running" not in totals:
        if "lemonade_server_up" in page:
            raise UnknownMetrics(
                f"{source} has no request gauges. Lemonade shows them only for a loaded llama.cpp "
                "model that responds within 1 s",
                "Load the model first. For other recipes, leave `server` out of --signals.",
            )
        raise UnknownMetrics(
            f"{source} has none of the known gauges: {_known_gauges()}",
            "Give the page of a vLLM, llama.cpp, SGLang or Lemonade server as --metrics-url.",
        )
    totals.setdefault("waiting", 0)
    return Activity(**totals, accepted_by_position=dict(by_position), family=family)


def _is_counted(meaning: str, labels: dict[str, str]) -> bool:
    """Return False for SGLang's live prefill counts, and for its gauges by priority."""
    if meaning in _GAUGES:
        return not labels.get("priority")
    return meaning != "steps" or labels.get("mode", "decode") == "decode"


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
    ).replace("lemonade:", "lemonade_")
