"""The cache of exported checkpoints. An export appears only when it is complete."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from ..config.cache import cache_folder
from .files import ModelFiles

_MANIFEST = "edge-export.json"
_RECIPE = 1
"""The export format's version. Increase it when a change alters the exported files."""


@dataclass(frozen=True)
class CachedExport:
    folder: Path

    @classmethod
    def of(cls, files: ModelFiles, dtype: str, target: str | None) -> "CachedExport":
        """Return the cache entry for an export. `target` is the execution provider, or "probe"."""
        label = re.sub(r"[^A-Za-z0-9._-]", "_", Path(files.name).name)[:40]
        return cls(cache_folder() / "exports" / f"{label}-{target}-{dtype}-{_key(files)}")

    def with_key_of(self, files: ModelFiles) -> "CachedExport":
        """Return the entry for the same export of another copy of the checkpoint."""
        kind = self.folder.name.rpartition("-")[0]
        return CachedExport(self.folder.with_name(f"{kind}-{_key(files)}"))

    @property
    def staging(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.partial")

    @property
    def lock(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.lock")

    def is_complete(self) -> bool:
        try:
            sizes = json.loads((self.folder / _MANIFEST).read_bytes())["sizes"]
            return all((self.folder / file).stat().st_size == sizes[file] for file in sizes)
        except (OSError, ValueError, LookupError, TypeError):
            return False

    def publish(self, versions: dict[str, str]) -> None:
        """Write the manifest, then atomically rename the staging folder to the export's folder."""
        files = [path for path in self.staging.iterdir() if path.is_file()]
        manifest = {"sizes": {path.name: path.stat().st_size for path in files}, "by": versions}
        (self.staging / _MANIFEST).write_text(json.dumps(manifest, indent=2))
        self.staging.rename(self.folder)


def _key(files: ModelFiles) -> str:
    return hashlib.sha256(json.dumps([_RECIPE, files.identity()]).encode()).hexdigest()[:16]
