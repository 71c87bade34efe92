"""Keep tokens and keys out of records and messages."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

HIDDEN = "[hidden]"

_SECRET_NAME = re.compile(
    r"""secret | passw | passphrase | credential
    | (?: token | (?:^|[_.-]|api|access|private)key | ^auth | authorization
        | (?:^|[_.-])pass | (?-i:[a-z]Pass) | [_.-]pwd ) (?:[_.-]?\d+)? $
    # A name such as API_KEYS or HF_TOKEN_READ, but not HF_TOKEN_PATH.
    | (?:api|access|private|auth|hf) [_.-]? (?:key|token) s? (?:$|[_.-](?!path|file|ids?$))""",
    re.IGNORECASE | re.VERBOSE,
)
_CERTAIN_SECRET_NAME = re.compile(
    r"""(?: password | passphrase | authorization | db[_.-]?pass
    | (?:api|access|private|auth|hf|client) [_.-]? (?:keys?|token|secret) ) (?:[_.-]?\d+)? $""",
    re.IGNORECASE | re.VERBOSE,
)
_QUERY = re.compile(r"(?<=[?&])([\w.-]+)=([^\s&#]+)")
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)=([^\s&=]+=*)(?=[\s&]|$)")
_OPTION = re.compile(r"(?<!\S)--([\w-]+)( +)([^\s-]\S{7,})")
_KEYED = re.compile(r"""(?<![\w.-])([\w.-]+)(["']?: *["']?(?:Bearer |Basic )?)([^\s"',}]{8,})""")
_CREDENTIAL = re.compile(r"\S{16,}")
_URL_USER = re.compile(r"(?<=://)[^/\s\"]{1,4096}(?=@)")
# The user:password of an address without a scheme. An image's name:tag@sha256:... is kept.
_BARE_USER = r"""(?<![^\s="'(,])[\w.%+-]{1,256}:[^/\s"]{1,256}(?=@(?!sha\d+:)[\w.\[\]:-]{1,256}"""
_USER_OF_HOST = re.compile(_BARE_USER + ")")
_USER_OF_HOST_AND_PORT = re.compile(_BARE_USER + r":\d)")
_URL_OPTION = re.compile(r"^(--[\w-]*url=(?:\w+://)?)(.+)(?=@)", re.DOTALL)
_SHORTEST_SECRET = 8  # Hiding every "1" or "true" would make the text unreadable.


def secret_values(*variables: Mapping[str, str]) -> list[str]:
    """Return the secrets in the environment, the command line and `variables`, longest first."""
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
    """Hide `secrets`, and anything that looks like TOKEN=..., in a message or a command line."""
    text = _USER_OF_HOST.sub(HIDDEN, scrub_data(message, secrets))
    text = _ASSIGNMENT.sub(lambda it: f"{it[1]}={_hide_if_secret(it[1], it[2])}", text)
    text = _KEYED.sub(lambda it: f"{it[1]}{it[2]}{_hide_if_secret(it[1], it[3])}", text)
    return _OPTION.sub(lambda it: f"--{it[1]}{it[2]}{_hide_if_secret(it[1], it[3])}", text)


def scrub_command(arguments: Sequence[str]) -> list[str]:
    """Return the command's arguments with the values of secret options hidden."""
    return [_scrub_argument(before, each) for before, each in pairwise(["", *arguments])]


def scrub_record(record: dict[str, Any], secrets: list[str]) -> dict[str, Any]:
    """Return the history record with its secrets hidden.

    The fields that identify a series get little or no scrubbing. Otherwise a password such as
    "raspberry" would rename the host "raspberrypi".
    """
    free = {key: record[key] for key in ("reason", "window", "evidence") if key in record}
    named = {key: record[key] for key in ("model", "params") if key in record}
    environment = scrub_data(record.get("environment", {}), secrets)
    long_secrets = list(filter(_CREDENTIAL.fullmatch, secrets))
    return {
        **record,
        **scrub_data(free, secrets, from_user=True),
        **scrub_data(named, long_secrets, from_user=True),
        "environment": environment,
    }


def scrub_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """Hide the secrets in labels. A label may contain a server's full command line."""
    return {name: scrub(text, []) for name, text in labels.items()}


def scrub_data(data: Any, secrets: list[str], from_user: bool = False) -> Any:
    """Hide the secrets in JSON-like data. Generated text such as `key=len` is kept.

    With `from_user`, an ambiguous key such as `first_token` has its value hidden only if the value
    looks like a credential.
    """
    if isinstance(data, dict):
        return {
            key: HIDDEN if _is_secret(key, it, from_user) else scrub_data(it, secrets, from_user)
            for key, it in data.items()
        }
    if isinstance(data, list | tuple):
        return [scrub_data(item, secrets, from_user) for item in data]
    if not isinstance(data, str):
        return data
    for secret in secrets:
        data = data.replace(secret, HIDDEN)
    data = _QUERY.sub(lambda it: f"{it[1]}={_hide_if_secret(it[1], it[2])}", data)
    if "@" not in data:
        return data
    # Without a port, generated text such as "Email:ann@example.org" would be hidden too.
    return _USER_OF_HOST_AND_PORT.sub(HIDDEN, _URL_USER.sub(HIDDEN, data))


def _scrub_argument(before: str, argument: str) -> str:
    if _is_secret_option(before) and argument[:1] != "-":
        return HIDDEN
    # In a URL option, everything before the last @ is a credential, whatever it contains.
    option = f"{before}=" if before.startswith("--") and before.endswith("url") else ""
    return scrub(_URL_OPTION.sub(rf"\1{HIDDEN}", option + argument).removeprefix(option), [])


def _is_secret(name: str, value: object, from_user: bool) -> bool:
    if not isinstance(value, str):
        return False
    names = _CERTAIN_SECRET_NAME if from_user and not _CREDENTIAL.fullmatch(value) else _SECRET_NAME
    return bool(names.search(name))


def _hide_if_secret(name: str, value: str) -> str:
    return HIDDEN if _SECRET_NAME.search(name) else value


def _is_secret_option(argument: str) -> bool:
    is_option = argument.startswith("--") and "=" not in argument
    return is_option and bool(_SECRET_NAME.search(argument[2:]))
