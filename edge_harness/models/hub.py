"""A model on the Hugging Face hub. A complete cached copy is used without network access."""

import io
import logging
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..config.values import format_size
from ..errors import Refused
from ..machine import laptop
from .files import CHUNK_BYTES, Folder, ModelFiles, sum_bytes_by_type, unreadable
from .laptop_repo import LaptopRepo

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # The library reads it on import.

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

log = logging.getLogger(__name__)

_SHA256_DIGITS = 64
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "hf_quant_config.json",
    "quantize_config.json",
)


def open_hub_model(repo: str, needs_weights: bool) -> ModelFiles:
    if laptop.is_attached():
        return LaptopRepo(repo, needs_weights)
    try:
        cached = hub.try_to_load_from_cache(repo, "tokenizer.json")
    except ValueError:
        message = f"{repo} is neither a folder nor a hub id."
        raise unreadable(message, "Check the model's name or path.") from None
    if isinstance(cached, str):
        snapshot = _Snapshot(repo, Path(cached).parent)
        if snapshot.is_complete(needs_weights):
            return snapshot
    return _Remote(repo)


def open_hub_files(
    repo: str, name: str, choose: Callable[[Iterable[str]], list[str]]
) -> ModelFiles:
    """Return one of a repository's models. `choose` picks its weight files from a list of files."""
    with suppress(OSError, Refused):
        if not laptop.is_attached() and (snapshot := cached_repo(repo)):
            snapshot.select(name, choose(snapshot.listed))
            if all(map(snapshot.has, snapshot.weight_files())):
                return snapshot
    remote = LaptopRepo(repo) if laptop.is_attached() else _Remote(repo)
    return remote.select(name, choose(remote.listed))


def cached_repo(repo: str) -> "_Snapshot | None":
    """Return whichever of a repository's files are in the hub's cache."""
    cache = Path(hub.constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    try:
        return _Snapshot(repo, cache / "snapshots" / (cache / "refs/main").read_text().strip())
    except OSError:
        return None


def open_listed_repo(repo: str) -> ModelFiles:
    """Return a repository with its full list of files, or its cached copy if the hub is down.

    A cached copy cannot show whether an optional file, such as modules.json, exists.
    """
    if laptop.is_attached():
        return LaptopRepo(repo)
    try:
        return _Remote(repo)
    except Refused:
        if snapshot := _cached_with_config(repo):
            return snapshot
        raise


@lru_cache  # Each task asks in turn.
def read_config(repo: str) -> dict[str, Any]:
    """Return a repository's config.json, from the cache if possible, or nothing on any failure."""
    if laptop.is_attached():
        return dict(laptop.ask("hub_config", repo=repo))
    try:
        return (_cached_with_config(repo) or _Remote(repo)).optional_json("config.json")
    except Refused:
        return {}


def _cached_with_config(repo: str) -> "_Snapshot | None":
    try:
        cached = hub.try_to_load_from_cache(repo, "config.json")
    except ValueError:
        message = f"{repo} is neither a folder nor a hub id."
        raise unreadable(message, "Check the model's name or path.") from None
    return _Snapshot(repo, Path(cached).parent) if isinstance(cached, str) else None


class _Snapshot(Folder):
    def __init__(self, repo: str, folder: Path) -> None:
        super().__init__(folder)
        self.name, self.revision = repo, folder.name

    @property
    def listed(self) -> set[str]:
        files = filter(Path.is_file, self.folder.rglob("*"))
        return {path.relative_to(self.folder).as_posix() for path in files}

    def is_complete(self, needs_weights: bool) -> bool:
        needed = ["tokenizer_config.json"]
        if needs_weights:
            needed += ["config.json", *(self.weight_files() or ["model.safetensors"])]
        return all(map(self.has, needed))


class _Remote(ModelFiles):
    def __init__(self, repo: str) -> None:
        self.name = self._repo = repo
        with self._hub_errors():
            info = hub.model_info(repo, timeout=30)
        self.revision = info.sha
        self.listed = {sibling.rfilename for sibling in info.siblings or ()}

    def has(self, file: str) -> bool:
        return file in self.listed

    def has_gguf(self) -> bool:
        return any(file.endswith(".gguf") for file in self.listed)

    def path(self, file: str) -> Path:
        # Download the branch, not a revision. Otherwise the next run cannot find the cached file.
        with self._hub_errors():
            return Path(hub.hf_hub_download(self._repo, file, tqdm_class=_LoggedProgress))

    def bytes_by_type(self, file: str) -> Counter[str]:
        with self._hub_errors(file):
            header = hub.parse_safetensors_file_metadata(self._repo, file, revision=self.revision)
        return sum_bytes_by_type(header.tensors.values())

    def size(self, file: str) -> int:
        if not (size := self._metadata(file).size):
            raise unreadable(f"The hub reports no size for {file} of {self.name}.")
        return size

    def digest(self, file: str) -> str:
        """Return the file's SHA-256. A large file's ETag is its SHA-256, which saves a download."""
        tag = self._metadata(file).etag or ""
        return tag if len(tag) == _SHA256_DIGITS else Folder(self.path(file).parent).digest(file)

    def _metadata(self, file: str) -> hub.HfFileMetadata:
        with self._hub_errors(file):
            return hub.get_hf_file_metadata(self._url(file))

    def _url(self, file: str) -> str:
        return hub.hf_hub_url(self._repo, file, revision=self.revision)

    def stream(self, file: str) -> Generator[bytes, None, None]:
        options: Any = {"headers": build_hf_headers(), "follow_redirects": True, "timeout": 30}
        with (
            self._hub_errors(file),
            hub.get_session().stream("GET", self._url(file), **options) as response,
        ):
            hub.hf_raise_for_status(response)
            yield from response.iter_bytes(CHUNK_BYTES)

    def fetch(self) -> Path:
        cached = (hub.try_to_load_from_cache(self._repo, it) for it in self.weight_files())
        if not all(isinstance(path, str) for path in cached):
            log.info("Downloading %s", self.name)
        # Download the weights last, so that cached weights imply a complete download.
        for file in [*filter(self.has, _SMALL_FILES), *self.weight_files()]:
            self.path(file)
        return self.path("config.json").parent

    @contextmanager
    def _hub_errors(self, what: str = "it") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hub's client raises hub, HTTP and OS errors.
            cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
            raise unreadable(
                f"{self.name} is not a local folder. Cannot fetch {what} from the hub ({cause}).",
                'Check the name, the network and the disk; for a gated model, run "hf auth login".',
            ) from None


class _LoggedProgress(tqdm):  # type: ignore[type-arg]
    """A progress bar that writes log lines, which suit both a terminal and a CI log."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        options.update(disable=False, file=io.StringIO(), mininterval=3, miniters=1)
        super().__init__(*args, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and self.total and self.total > 10 << 20:
            file = self.desc.rpartition("/")[2]
            # tqdm disables itself when it closes. Log the final update as an ordinary line.
            extra = {"progress": None if self.disable else (self.n, self.total)}
            log.info("  %s: %s of %s", file, *map(format_size, (self.n, self.total)), extra=extra)
