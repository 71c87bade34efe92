"""Find the options that the user gave, but that have no effect on a run."""

from collections.abc import Iterator, Mapping

from ..config.settings import Settings
from .route import Route

_GATE = ("signals", "max_foreign_cpu", "poll", "confirm", "window_timeout", "retries")
_LENGTHS = ("prompt_tokens", "gen_tokens", "context_tokens")


def why_ignored(route: Route, settings: Settings) -> Mapping[str, str]:
    """Return the settings that have no effect on the route, each with a phrase that says why."""
    unused = dict.fromkeys(route.backend.ignored_settings, f"on the route {route.name}")
    if settings.clean_window:  # The gate uses these addresses on every route.
        unused = {name: why for name, why in unused.items() if name not in ("url", "metrics_url")}
    return {**dict(_lacking_another_option(settings)), **unused}


def _lacking_another_option(settings: Settings) -> Iterator[tuple[str, str]]:
    benchmarks = settings.benchmarks
    has_cells = "sweep" in benchmarks or "soak" in benchmarks
    for names, is_used, why in (
        (_GATE, settings.clean_window, "without --clean-window"),
        (_LENGTHS, has_cells or "capacity" in benchmarks, "without the sweep, soak or capacity"),
        (("concurrency",), has_cells, "without the sweep or the soak benchmark"),
        (("graph",), "graph" in benchmarks, "without the graph benchmark"),
        (("min_accuracy",), settings.data, "without --data"),
        (("seed",), settings.temperature, "at temperature 0"),
        (("emulated_text",), settings.allow_emulated, "without --allow-emulated"),
        (("prefer",), not settings.device, "together with --device"),
    ):
        if not is_used:
            yield from ((name, why) for name in names)
