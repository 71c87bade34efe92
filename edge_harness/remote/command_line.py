"""Find the local files in a command line, and rewrite the line for a board."""

import os
import tomllib
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..config.secrets import scrub, scrub_command, scrub_data, secret_values
from ..config.textfile import read_text
from ..errors import BadInput
from ..tasks.speech import audio
from ..tasks.vision import pictures
from .companions import with_companions

# The options and TOML keys whose value may be a local file. `python`, `program` and
# `provider-dir` are not among them, because they name what is installed on the board.
_INPUTS = {
    *("model", "tokenizer", "reference", "recogniser", "graph", "inputs", "data", "hardware"),
    *("host-profile", "pipeline", "matrix", "sent"),
}
_OUTPUTS = {"output", "profile-dir"}
_TOML_FILES = {"host-profile", "pipeline"}
_PROMPTS = {"prompt", "input"}
_SAMPLE_SUFFIXES = (*pictures.SUFFIXES, *audio.SUFFIXES)
_SIDES = {"a", "b"}
_STAY_HERE = {"ssh", "ssh-config", "json", "history"}
_MAX_TOML_BYTES = 1 << 20
_SHORTEST_SECRET = 16  # A shorter value, such as "raspberry", may also be part of a name.


@dataclass(frozen=True)
class _Word:
    """One argument. `prefix` is the text before a path, as in `--a=model=`."""

    prefix: str
    value: str = ""
    role: Literal["text", "input", "output"] = "text"

    @property
    def path(self) -> Path:
        return Path(os.path.abspath(os.path.expanduser(self.value)))  # noqa: PTH100


class CommandLine:
    """A command without the options that only the laptop uses. Raises BadInput for a secret."""

    def __init__(self, command: str, words: Sequence[str], flags: Container[str]) -> None:
        """`flags` are the command's options that take no value."""
        self.command, self._words = command, []
        self.inputs: list[Path] = []
        """The files and folders to make equal on the board. Some of them may not exist."""
        self.named: set[str] = set()
        """The options that were given, without their dashes."""
        self._parts: dict[str, dict[str, Any]] = {f"--{it}": {} for it in _SIDES if command == "ab"}
        rest = iter(words[len(command.split()) :])
        for word in rest:
            name, has_value, value = word.removeprefix("--").partition("=")
            if word == "--":
                self._words += [_Word(word), *map(self._operand, rest)]
            elif not word.startswith("--"):
                self._words.append(self._operand(word))
            elif word not in flags:
                value = value if has_value else next(rest)
                self._words += [] if name in _STAY_HERE else [self._option(name, value)]
                self.named.add(name)
            else:
                self._words.append(_Word(word))
        self._check_for_secrets()

    @property
    def outputs(self) -> dict[Path, str]:
        """The files and folders to fetch, each with its option."""
        return {it.path: it.prefix.rstrip("=") for it in self._words if it.role == "output"}

    @property
    def route_choices(self) -> list[dict[str, Any]]:
        """The settings that choose a route, for each side of `ab` or stage of a pipeline."""
        # A part with its own runtime or server needs nothing installed.
        return [
            {key: part[key] for key in ("route", "model") if key in part}
            for part in [*self._parts.values()] or [{}]
            if not part.keys() & {"python", "program", "url"}
        ]

    def words(self, mirrored: Callable[[Path], str]) -> list[str]:
        """Return the arguments for a board whose copy of a local path is at `mirrored(path)`."""
        return [word.prefix + _value_for_board(word, mirrored) for word in self._words]

    def _option(self, name: str, value: str) -> _Word:
        prefix = f"--{name}="
        if name in _SIDES and "=" in value:
            key, _, value = value.partition("=")
            stage, _, setting = key.strip().lstrip("-").replace("_", "-").rpartition(".")
            self._parts.setdefault(f"--{name}{stage}", {})[setting] = value
            prefix, name = f"{prefix}{key}=", setting
        if name in _OUTPUTS and value:
            return _Word(prefix, value, "output")
        if name in _INPUTS or (name in _PROMPTS and value.lower().endswith(_SAMPLE_SUFFIXES)):
            return self._input(prefix, value, name in _TOML_FILES)
        return _Word(prefix, value)

    def _operand(self, value: str) -> _Word:
        if self.command == "history export":
            return _Word("", value, "output")
        # Of gate's command, only a file named from this folder is sent: /bin/sh is the board's.
        is_boards = self.command == "gate" and (os.path.isabs(value) or not os.path.isfile(value))  # noqa: PTH117
        return _Word("", value) if is_boards or self.command == "setup" else self._input("", value)

    def _input(self, prefix: str, value: str, is_toml: bool = False) -> _Word:
        word = _Word(prefix, value, "input")
        if value and os.path.exists(word.path):
            self._add(word.path)
            if is_toml:
                self._add_files_in(word.path)
            return word
        if value and _is_relative(value):  # An earlier run may have left a copy on the board.
            self.inputs.append(word.path)
        return _Word(prefix, value)  # A hub id, or a path on the board.

    def _add(self, path: Path) -> None:
        self.inputs += with_companions(path) if os.path.isfile(path) else [path]

    def _add_files_in(self, toml: Path) -> None:
        try:
            text = read_text(toml, _MAX_TOML_BYTES)
            document = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"Cannot use {toml}: {error}. Check the file.") from None
        if scrub_data(document, [], from_user=True) != document or _has_known_secret(text):
            raise _secret_found(str(toml))
        if isinstance(stages := document.get("stages"), list):
            self._parts |= {f"{toml}{n}": it for n, it in enumerate(stages) if isinstance(it, dict)}
        for key, value in _strings_in(document, ""):
            path = Path(os.path.normpath(toml.parent / os.path.expanduser(value)))
            if key in _INPUTS and value and _is_relative(value):
                is_new = path not in self.inputs
                self._add(path)
                if key in _TOML_FILES and is_new and os.path.isfile(path):
                    self._add_files_in(path)
            elif key in _INPUTS and value and os.path.exists(path):
                raise BadInput(
                    f'{toml} names {value} as "{key}". With --ssh, write a local path relative to '
                    "that file, so that it is also valid on the other host."
                )

    def _check_for_secrets(self) -> None:
        for word in self._words:
            text, is_prompt = word.prefix + word.value, word.prefix.strip("-=") in _PROMPTS
            if _has_known_secret(text) or not (is_prompt or scrub(word.value, []) == word.value):
                raise _secret_found(word.prefix.partition("=")[0] or "The command")
        plain = [
            it.prefix + it.value for it in self._words if it.prefix.strip("-=") not in _PROMPTS
        ]
        if scrub_command(plain) != plain:
            raise _secret_found("The command")


def _value_for_board(word: _Word, mirrored: Callable[[Path], str]) -> str:
    # The board runs in its copy of this folder, so most relative paths can stay as they were typed.
    is_valid_there = _is_relative(word.value) and "\\" not in word.value and ".." not in word.value
    return word.value if word.role == "text" or is_valid_there else mirrored(word.path)


def _is_relative(value: str) -> bool:
    return not (Path(value).anchor or value.startswith("~"))


def _strings_in(data: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(data, str):
        yield key, data
    elif isinstance(data, list | dict):
        for name, value in data.items() if isinstance(data, dict) else ((key, it) for it in data):
            yield from _strings_in(value, name)


def _has_known_secret(text: str) -> bool:
    return any(len(secret) >= _SHORTEST_SECRET and secret in text for secret in secret_values())


def _secret_found(place: str) -> BadInput:
    return BadInput(
        f"{place} seems to contain a password or a key, and --ssh sends no secret. Remove it. "
        "If the other host needs it, set it in that host's own environment."
    )
