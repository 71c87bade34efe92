"""Recognise a GGUF model by its name, and find the files that the name stands for."""

import os
import re
from collections.abc import Iterable

from ..files import unreadable

MAGIC = b"GGUF"

_ON_THE_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*):(\w[\w./-]*)")
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANTISATION = re.compile(r"[-._]((?:[it]?q\d|b?f(?:16|32)|\w\wfp4)\w*)\.gguf$", re.IGNORECASE)


def is_gguf(model: str) -> bool:
    """Return whether `model` names a GGUF file, or a quantisation in a hub repository."""
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        return False
    return model.lower().endswith(".gguf") or bool(on_the_hub(model)) or _starts_as_gguf(path)


def on_the_hub(model: str) -> tuple[str, str] | None:
    """Return the repository and the quantisation of a REPO:QUANT name, or None."""
    found = _ON_THE_HUB.fullmatch(model)
    return (found[1], found[2]) if found and not os.path.lexists(model) else None


def parts_of(file: str) -> list[str]:
    """Return the names of all parts of the model that `file` belongs to, in order."""
    if not (found := _PART.search(file)):
        return [file]
    numbers = range(1, max(int(found[2]), 1) + 1)
    return [_PART.sub(f"-{number:05}-of-{found[2]}", file) for number in numbers]


def choose_files(repo: str, wanted: str, listed: Iterable[str]) -> list[str]:
    """Return the parts of the model that has the quantisation or the file name `wanted`."""
    # Each model, by its name without part numbers. A whole file sorts last, and so is preferred.
    files = sorted(it for it in listed if it.lower().endswith(".gguf"))
    models = {_PART.sub("", it): it for it in files if "mmproj" not in it.lower()}
    pattern = re.compile(rf"(^|[-._/]){re.escape(wanted)}(\.gguf)?$", re.IGNORECASE)
    matches = [it for whole, it in models.items() if pattern.search(whole)]
    if len(matches) == 1:
        return parts_of(matches[0])
    if matches:
        names = ", ".join(_PART.sub("", it) for it in matches)
        remedy = f"Name one of them, as in {repo}:{_PART.sub('', matches[0])}."
        raise unreadable(f"{repo} has several files in {wanted}: {names}.", remedy)
    if not models:
        raise unreadable(f"{repo} has no GGUF file.", f"Leave out :{wanted}, or check the name.")
    offered = {found[1] if (found := _QUANTISATION.search(it)) else it for it in models}
    raise unreadable(f"{repo} has no file in {wanted}.", f"Choose {', '.join(sorted(offered))}.")


def _starts_as_gguf(path: str) -> bool:
    """Recognise a file that has no suffix, such as one of Ollama's."""
    try:
        if not os.path.isfile(path):  # Opening a pipe would block.
            return False
        with open(path, "rb") as file:  # noqa: PTH123
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False
