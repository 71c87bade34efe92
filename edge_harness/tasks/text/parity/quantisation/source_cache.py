"""Keep the source model's logits for the fixed text, so that several quantisations share a pass."""

import hashlib
import json
import logging
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from .....config.cache import cache_folder
from .....models.files import ModelFiles
from .....sessions.distribution import Distribution
from .....sessions.scorer import Scorer

log = logging.getLogger(__name__)

MOST_BYTES = 1 << 30


async def source_distributions(
    source: Scorer, files: ModelFiles, tokens: list[int], start: int
) -> list[Distribution]:
    """Return the source's predictions of `tokens[start:]`, from the cache if they are there."""
    key = [files.identity(), source.worker.versions.get("transformers"), tokens, start]
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    path = cache_folder() / "logits" / f"{name}.npy"
    with suppress(OSError, ValueError, EOFError):  # A missing or damaged entry is computed again.
        rows = [Distribution(row) for row in np.load(path)]
        os.utime(path)
        return rows
    rows = await source.distributions(tokens, start)
    try:
        _store(path, rows)
    except OSError as error:
        log.debug("The source model's logits were not cached: %s", error)
    return rows


def _store(path: Path, rows: list[Distribution]) -> None:
    """Add an entry atomically, and remove the least recently used ones beyond MOST_BYTES."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.npy")
    try:
        np.save(partial, np.stack([row.scores for row in rows]))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    total = 0
    for entry in sorted(path.parent.iterdir(), key=lambda it: -it.stat().st_mtime_ns):
        if (total := total + entry.stat().st_size) > MOST_BYTES:
            entry.unlink()
