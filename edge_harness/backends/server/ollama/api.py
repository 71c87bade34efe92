"""Recognise Ollama, describe one of its models, and load it."""

import re
from dataclasses import replace
from typing import TypeVar

import msgspec
from yarl import URL

from ....config.address import under
from ....config.dtypes import dtype_name
from ..discovery import Server, ServerMissing
from ..http import ServerError, ask, quoted

T = TypeVar("T")

FAMILY = "ollama"
WEIGHTS_FILE = re.compile(r"sha256-[0-9a-f]{64}")


class _OllamaVersion(msgspec.Struct):
    version: str


class _OllamaDetails(msgspec.Struct):
    quantization_level: str = ""


class ModelCard(msgspec.Struct):
    """The answer of /api/show."""

    details: _OllamaDetails = msgspec.field(default_factory=_OllamaDetails)
    modelfile: str = ""
    capabilities: list[str] | None = None
    remote_host: str = ""
    """Where Ollama forwards the requests for a cloud model."""

    @property
    def dtype(self) -> str | None:
        name = dtype_name(quoted(self.details.quantization_level))
        return None if name in ("", "unknown") else name

    @property
    def weights(self) -> str | None:
        """The name of the file that has the model's weights."""
        found = WEIGHTS_FILE.search(self.modelfile)
        return found[0] if found else None


class LoadedModel(msgspec.Struct):
    """An entry of /api/ps."""

    name: str
    size: int = 0
    size_vram: int = 0
    context_length: int = 0


class _OllamaLoaded(msgspec.Struct):
    models: list[LoadedModel]


def recognise(server: Server, timeout_s: float) -> Server:
    """Return the description with Ollama's facts added, if Ollama runs the model itself."""
    is_known = server.family or server.is_lemonade
    if is_known or not (version := _find_version(server.root, timeout_s)):
        return server
    remedy = 'Name a text model from "ollama list" with --model.'
    try:
        card = _show(server.root, server.model, timeout_s)
    except ServerError as error:
        raise ServerMissing(str(error), remedy) from None
    if card.capabilities and "completion" not in card.capabilities:
        raise ServerMissing(f"{server.shown_model} does not generate text.", remedy)
    if card.remote_host:
        return server
    return replace(server, family=FAMILY, version=version, dtype=card.dtype, weights=card.weights)


def _find_version(root: URL, timeout_s: float) -> str | None:
    """Return Ollama's version, or None for another server. Some imitate parts of its API."""
    try:
        if ask(root, timeout_s) != (200, "Ollama is running"):
            return None
        return quoted(_call(root, "version", timeout_s, _OllamaVersion).version)
    except (OSError, ServerError):
        return None


def _show(root: URL, model: str, timeout_s: float) -> ModelCard:
    return _call(root, "show", timeout_s, ModelCard, {"model": model})


def load(server: Server, timeout_s: float) -> LoadedModel | None:
    """Have Ollama load the model, as any request would. Return its entry in /api/ps."""
    root, model, weights = server.root, server.model, server.weights
    _call(root, "generate", timeout_s, dict, {"model": model, "stream": False})
    for each in _call(root, "ps", timeout_s, _OllamaLoaded).models:
        # Models with the same weights share one entry, under the name that loaded them.
        if each.name == model or (weights and _show(root, each.name, timeout_s).weights == weights):
            return each
    return None


def _call(root: URL, path: str, timeout_s: float, answer_type: type[T], body: object = None) -> T:
    try:
        status, answer = ask(under(root, f"api/{path}"), timeout_s, body)
        if status == 200:
            return msgspec.convert(answer, answer_type)
        problem = f"HTTP {status}: {quoted(answer)}"
    except (OSError, msgspec.ValidationError) as error:
        problem = quoted(error)
    raise ServerError(f"Ollama's /api/{path} failed ({problem}).")
