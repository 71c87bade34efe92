"""Find out a server's type, model and limits, using read-only requests."""

from dataclasses import dataclass, field
from typing import Any

from yarl import URL

from ...config.address import server_root, shown, under
from ...config.settings import UNNAMED_MODEL, Settings
from ...machine.listeners import find_server_processes
from ...machine.osfiles import Unreadable
from ...machine.server_processes import ServerProcesses
from ...routes.resolve import ResolvedRoute
from .http import KEY_VARIABLE, ask, escaped, quoted

TIMEOUT_S = 30.0
_FAMILIES = ("vllm", "llamacpp", "sglang")


class ServerMissing(Exception):
    """An unusable or unreachable server. The arguments are a message and a remedy."""


@dataclass(frozen=True)
class Server:
    """A server's address, model and limits. A value that it does not report is None."""

    root: URL = field(repr=False)
    api: URL = field(repr=False)
    """The base URL of the `completions` endpoint."""
    model: str
    """The exact name for requests. Use `shown_model` anywhere else."""
    family: str | None = None
    version: str | None = None
    context: int | None = None
    slots: int | None = None
    is_lemonade: bool = False
    dtype: str | None = None
    weights: str | None = None
    """The name of the model's file, which tells its process from those of other models."""

    @property
    def address(self) -> str:
        return shown(self.root)

    @property
    def shown_model(self) -> str:
        return escaped(self.model)

    def has_visible_processes(self) -> bool:
        try:
            ServerProcesses(find_server_processes(self.address))
        except Unreadable:
            return False
        return True

    def __str__(self) -> str:
        name = " ".join(filter(None, [self.family, self.version]))
        return f"{name} at {self.address}" if name else self.address


@dataclass(frozen=True, kw_only=True)
class ServerRoute(ResolvedRoute):
    server: Server
    has_visible_processes: bool = False

    @property
    def versions(self) -> dict[str, str]:
        return {self.server.family or "server": self.server.version or "unknown"}


def find_server(url: str, settings: Settings) -> Server:
    """Query the server at `url` and return its description, or raise ServerMissing."""
    root, timeout_s = server_root(url), min(settings.start_timeout, TIMEOUT_S)
    api, listed = _list_models(root, timeout_s)
    model = _choose_model(settings, listed, shown(root))
    card = listed.get(model) or next(iter(listed.values()), {})
    family = card.get("owned_by") if card.get("owned_by") in _FAMILIES else None

    page = {"llamacpp": "props", "sglang": "get_server_info"}.get(str(family), "version")
    try:
        status, facts = ask(under(root, page), timeout_s)
    except OSError:
        status, facts = 0, None
    facts = facts if status == 200 and isinstance(facts, dict) else {}
    version = quoted(facts.get("version") or facts.get("build_info")) or None
    per_slot = facts.get("default_generation_settings")
    context = per_slot.get("n_ctx") if isinstance(per_slot, dict) else card.get("max_model_len")
    if is_lemonade := card.get("owned_by") == "lemonade":
        context = card.get("context_length")
    context, slots = _positive_int(context), _positive_int(facts.get("total_slots"))
    return Server(root, api, model, family, version, context, slots, is_lemonade)


def _list_models(root: URL, timeout_s: float) -> tuple[URL, dict[str, dict[str, Any]]]:
    address = shown(root)
    for api in (under(root, "v1"), root):  # A gateway's base need not end in /v1.
        try:
            status, answer = ask(under(api, "models"), timeout_s)
        except OSError as error:
            problem = f"nothing answers at {address} ({error})."
            raise ServerMissing(problem, "Start the server, or correct --url.") from None
        cards = answer.get("data") if isinstance(answer, dict) else None
        if status == 200 and isinstance(cards, list):
            named = [it for it in cards if isinstance(it, dict) and isinstance(it.get("id"), str)]
            return api, {card["id"]: card for card in named}
        problem = f"{address} answers HTTP {status} ({quoted(answer):.200})."
        if status in (401, 403):
            raise ServerMissing(problem, f"Set {KEY_VARIABLE} to the server's API key.")
        if 300 <= status < 400:
            raise ServerMissing(f"{address} redirects.", "Give the final address as --url.")
        if status >= 500:
            raise ServerMissing(problem, "Wait until the server is ready, or check its log.")
    return under(root, "v1"), {}


def _choose_model(settings: Settings, listed: dict[str, dict[str, Any]], address: str) -> str:
    asked = settings.model
    if asked not in listed:  # The user may give a name in the form that the harness shows.
        asked = next((name for name in listed if escaped(name) == asked), asked)
    if asked not in listed and f"{asked}:latest" in listed:  # Ollama's default tag.
        asked += ":latest"
    # With several routes, --model names local files, which the server may list under another name.
    has_other_routes = len(settings.route) > 1 or "all" in settings.route
    if asked == UNNAMED_MODEL or (has_other_routes and listed and asked not in listed):
        if not listed:
            problem = f"{address} lists no model under /v1/models."
            raise ServerMissing(problem, "Check --url, or name the model with --model.")
        return next(iter(listed))
    # Only vLLM rejects a model name that it does not list.
    if asked not in listed and any(card.get("owned_by") == "vllm" for card in listed.values()):
        problem = f"{address} does not serve {asked}, only {quoted(', '.join(listed))}."
        raise ServerMissing(problem, "Correct --model, or leave it out.")
    return asked


def _positive_int(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None
