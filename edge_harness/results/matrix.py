"""The CI matrix: the hosts of a fleet, and the routes that each host must run."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ..config.textfile import read_text
from ..errors import BadInput

_MAX_BYTES = 1 << 20

# These values end up in bash and PowerShell command lines, so shell syntax is not allowed.
_Name = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*\Z")]
_Path = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_./][A-Za-z0-9_./:-]*\Z")]


class Host(msgspec.Struct, forbid_unknown_fields=True):
    labels: Annotated[list[str], msgspec.Meta(min_length=1)]
    routes: Annotated[list[_Name], msgspec.Meta(min_length=1)]
    profile: _Path | None = None
    python: _Path | None = None
    baselines: list[str] = []


class Matrix(msgspec.Struct, forbid_unknown_fields=True):
    hosts: Annotated[dict[_Name, Host], msgspec.Meta(min_length=1)]

    def baselines_of(self, hosts: Iterable[str]) -> list[str]:
        return [run_id for host in hosts for run_id in self.hosts[host].baselines]

    def lists(self, host: str, route: str) -> bool:
        """Return whether the matrix expects this route on this host."""
        return host in self.hosts and not {route, "all"}.isdisjoint(self.hosts[host].routes)

    def missing(self, sent: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        """Return the (host, route) pairs that the matrix lists and `sent` lacks."""
        received = set(sent)
        received |= {(host, "all") for host, _ in received}
        listed = [(name, route) for name, host in self.hosts.items() for route in host.routes]
        return [pair for pair in listed if pair not in received]

    def jobs(self) -> list[dict[str, Any]]:
        """Return the `include` list of a GitHub Actions matrix."""
        return [_job(name, host) for name, host in self.hosts.items()]


def load_matrix(path: Path) -> Matrix:
    try:
        document = tomllib.loads(read_text(path, _MAX_BYTES))
        _check_each_host(document.get("hosts"))
        return msgspec.convert(document, Matrix)
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"The matrix {path} is invalid: {error}. Each [hosts.NAME] table takes labels and "
            "routes, and may have profile, python and baselines."
        ) from None


def _check_each_host(hosts: object) -> None:
    """Validate each host separately, because msgspec's error does not name the faulty host."""
    for name, table in hosts.items() if isinstance(hosts, dict) else ():
        try:
            msgspec.convert(name, _Name)
            msgspec.convert(table, Host)
        except msgspec.ValidationError as error:
            raise ValueError(f"in [hosts.{name}], {error}") from None


def _job(name: str, host: Host) -> dict[str, Any]:
    is_windows = "windows" in map(str.lower, host.labels)
    profile = f' "--edge-host-profile={host.profile}"' if host.profile else ""
    return {
        "host": name,
        "labels": list(dict.fromkeys(["self-hosted", *host.labels])),
        "routes": ",".join(host.routes),
        "python": host.python or ("python" if is_windows else "python3"),
        "options": f'"--edge-host={name}"{profile}',
    }
