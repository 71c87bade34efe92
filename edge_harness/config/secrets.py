"""Keep tokens and keys out of records and messages."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

HIDDEN = "[hidden]"

_SECRET_NAME = re.compile(
    r"secret|passw|credential|(?:token|(?:^|[_.-]|api|access|private)key|^auth|authorization)$",
    re.IGNORECASE,
)
_SURE_NAME = re.compile(
    r"(?:password|authorization|(?:api|access|private|auth|hf|client)[_.-]?(?:key|token|secret))$",
    re.IGNORECASE,
)
_QUERY = re.compile(r"(?<=[?&])([\w.-]+)=([^\s&#]+)")
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)=([^\s&=]+=*)(?=[\s&]|$)")
_OPTION = re.compile(r"(?<!\S)--([\w-]+)( +)([^\s-]\S{7,})")
_KEYED = re.compile(r"""(?<![\w.-])([\w.-]+)(["']?: *["']?(?:Bearer |Basic )?)([^\s"',}]{8,})""")
_CREDENTIAL = re.compile(r"\S{16,}")
_URL_USER = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_SHORTEST_SECRET = 8  # Hiding "1" or "true" wherever it stands would ruin the text.


def secret_values(*variables: Mapping[str, str]) -> list[str]:
    """The secrets in the environment, on the command line and in these, longest first."""
    words = [part for argument in sys.argv for part in argument.split("=", 1)]
    options = {name[2:]: value for name, value in pairwise(words) if _is_secret_option(name)}
    found = {
        value
        for each in (os.environ, options, *variables)
        for name, value in each.items()
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET and value[:2] != "--"
    }
    return sorted(found, key=len, reverse=True)


def scrub(message: str, secrets: list[str]) -> str:
    """For a message or a command line, where anything shaped like TOKEN=... is taken for one."""
    text = scrub_data(message, secrets)
    text = _ASSIGNMENT.sub(lambda it: f"{it[1]}={_unless_secret(it[1], it[2])}", text)
    text = _KEYED.sub(lambda it: f"{it[1]}{it[2]}{_unless_secret(it[1], it[3])}", text)
    return _OPTION.sub(lambda it: f"--{it[1]}{it[2]}{_unless_secret(it[1], it[3])}", text)


def scrub_command(arguments: Sequence[str]) -> list[str]:
    return [
        HIDDEN if _is_secret_option(before) and each[:1] != "-" else scrub(each, [])
        for before, each in zip(["", *arguments], arguments, strict=False)
    ]


def scrub_record(record: dict[str, Any], secrets: list[str]) -> dict[str, Any]:
    """What names a series is left whole, lest a password such as "raspberry" rename a host."""
    free = {key: record[key] for key in ("reason", "window", "evidence") if key in record}
    named = {key: record[key] for key in ("model", "params") if key in record}
    environment = scrub_data(record.get("environment", {}), secrets)
    long_secrets = list(filter(_CREDENTIAL.fullmatch, secrets))
    return {
        **record,
        **scrub_data(free, secrets, is_users=True),
        **scrub_data(named, long_secrets, is_users=True),
        "environment": environment,
    }


def scrub_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """A label may hold a server's whole command line."""
    return {name: scrub(text, []) for name, text in labels.items()}


def scrub_data(data: Any, secrets: list[str], is_users: bool = False) -> Any:
    """For JSON-like evidence, where a model's text such as `key=len` must stay as it is.

    In a user's own data, a name such as `first_token` hides only what looks like a credential.
    """
    if isinstance(data, dict):
        return {
            key: HIDDEN
            if _is_secret(key, value, is_users)
            else scrub_data(value, secrets, is_users)
            for key, value in data.items()
        }
    if isinstance(data, list | tuple):
        return [scrub_data(item, secrets, is_users) for item in data]
    if not isinstance(data, str):
        return data
    for secret in secrets:
        data = data.replace(secret, HIDDEN)
    data = _QUERY.sub(lambda it: f"{it[1]}={_unless_secret(it[1], it[2])}", data)
    return _URL_USER.sub(HIDDEN, data)


def _is_secret(name: str, value: object, is_users: bool) -> bool:
    if not isinstance(value, str):
        return False
    names = _SURE_NAME if is_users and not _CREDENTIAL.fullmatch(value) else _SECRET_NAME
    return bool(names.search(name))


def _unless_secret(name: str, value: str) -> str:
    return HIDDEN if _SECRET_NAME.search(name) else value


def _is_secret_option(argument: str) -> bool:
    is_option = argument.startswith("--") and "=" not in argument
    return is_option and bool(_SECRET_NAME.search(argument[2:]))
