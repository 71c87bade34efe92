"""Give runtimes a checkpoint whose text files are UTF-8 without a BOM, which they require."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from ..config.cache import CACHE_VARIABLE, cache_folder
from ..config.textfile import encoding_of
from ..errors import HarnessError
from .files import Folder

_TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)


def in_utf8(path: Path) -> Path:
    """Return the checkpoint's folder, or a cached copy if a text file has a BOM or is UTF-16.

    The copy links to the other files. The checkpoint's own folder is never changed.
    """
    source = Folder(path)
    try:
        recoded = [name for name in filter(source.has, _TEXT_FILES) if _needs_recoding(path / name)]
        if not recoded:
            return path
        key = hashlib.sha256(json.dumps([source.name, source.identity()]).encode()).hexdigest()
        copy = cache_folder() / "utf-8" / key[:16]
        if not copy.is_dir():
            _write_copy(source, recoded, copy)
    except OSError as error:
        raise HarnessError(
            f"Cannot make a UTF-8 copy of {path} ({error}). Save its JSON files as UTF-8 without "
            f"a BOM, or set {CACHE_VARIABLE} to a folder with free space."
        ) from None
    return copy


def _needs_recoding(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4)
    return start.startswith("\ufeff".encode()) or encoding_of(start) != "utf-8"


def _write_copy(source: Folder, recoded: list[str], copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", dir=copy.parent) as scratch:
        staging = Path(scratch, "copy")
        for name in source.checkpoint_files():
            (target := staging / name).parent.mkdir(parents=True, exist_ok=True)
            if name in recoded:
                target.write_bytes(source.text(name).encode())
                continue
            try:  # A hard link would change the file's ctime, and so the checkpoint's identity.
                target.symlink_to(source.path(name))
            except OSError:  # Windows allows links only in developer mode.
                shutil.copyfile(source.path(name), target)
        try:
            staging.rename(copy)
        except OSError:
            if not copy.is_dir():  # Otherwise another run has just made the same copy.
                raise
