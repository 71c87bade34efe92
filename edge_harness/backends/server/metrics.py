"""Read the load of a vLLM, llama.cpp or SGLang server from its Prometheus page."""

import math
import re
from collections import defaultdict
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from ...config.address import parse_url, server_root, shown, under
from ...errors import BadInput
from ...sessions.activity import Activity, ActivityUnreadable
from .http import fetch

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
    totals: dict[str, Any] = defaultdict(int)
    by_position: dict[int, int] = defaultdict(int)
    families = set()
    for line in lines:
        try:
            family, meaning, labels, count = _read_line(line)
            if meaning == "accepted_by_position":
                by_position[int(labels["position"])] += count
            # SGLang also lists each gauge by priority. Skip those lines, so nothing counts twice.
            elif not (meaning in _GAUGES and labels.get("priority")):
                totals[meaning] += count
        except (ValueError, LookupError):
            raise ActivityUnreadable(f"{source} has an invalid count: {line:.200}") from None
        families.add(family)
    if "running" not in totals:
        raise UnknownMetrics(
            f"{source} has none of the known gauges: {_known_gauges()}",
            "Give the page of a vLLM, llama.cpp or SGLang server as --metrics-url.",
        )
    totals.setdefault("waiting", 0)
    return Activity(**totals, accepted_by_position=dict(by_position), is_lazy="sglang" in families)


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
