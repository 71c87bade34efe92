"""Recognise a Piper voice by its name, and find its two files: NAME.onnx and NAME.onnx.json."""

import os
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path, PurePosixPath

from ..config.settings import Settings
from ..config.values import suggest
from .files import Folder, ModelFiles, unreadable

TEXT_TO_SPEECH = "text-to-speech"

_ON_THE_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/([a-z]{2,3}_[A-Z]{2}-[\w-]+)")
_PIPER_VOICES = "rhasspy/piper-voices"


def is_voice(settings: Settings) -> bool:
    """Return whether --model is run as a voice. With --inputs or --dim, it is a bare graph."""
    if settings.task or settings.inputs or settings.dim or settings.url:
        return settings.task == TEXT_TO_SPEECH
    if os.path.lexists(path := Path(os.path.expanduser(settings.model))):
        return not os.path.isfile(path / "config.json") and bool(_voices_at(path))
    return settings.model == _PIPER_VOICES or bool(_ON_THE_HUB.fullmatch(settings.model))


def open_voice_files(name: str) -> ModelFiles:
    """Return the voice's files. Their `weight_files` are the graph and then its config."""
    path = Path(os.path.expanduser(name))
    if not os.path.lexists(path) and (found := _ON_THE_HUB.fullmatch(name)):
        from .hub import open_hub_files  # A slow import, which local voices do not need.

        return open_hub_files(found[1], name, partial(_choose_files, found[1], found[2]))
    if len(voices := _voices_at(path)) != 1:
        raise unreadable(
            f"{name} has several voices." if voices else f"{name} is not one Piper voice.",
            "Give a file NAME.onnx that has NAME.onnx.json beside it, or a voice on the hub, "
            f"such as {_PIPER_VOICES}/en_US-ljspeech-medium.",
        )
    graph = voices[0].absolute()
    return Folder(graph.parent).select(str(graph), [graph.name, f"{graph.name}.json"])


def _voices_at(path: Path) -> list[Path]:
    """Return the graphs that have a config beside them: the file itself, or those in the folder."""
    graphs = sorted(path.glob("*.onnx")) if os.path.isdir(path) else [path]
    return [it for it in graphs if it.suffix == ".onnx" and os.path.isfile(f"{it}.json")]


def _choose_files(repo: str, voice: str, listed: Iterable[str]) -> list[str]:
    graphs = {PurePosixPath(it).stem: it for it in listed if it.endswith(".onnx")}
    if voice not in graphs:
        raise unreadable(f"{repo} has no voice {voice}.", suggest(voice, graphs))
    return [graphs[voice], f"{graphs[voice]}.json"]
