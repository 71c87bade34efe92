"""Find the processes of the server under test from its address, in a container too."""

import contextlib
import ipaddress
import re
import socket
from pathlib import Path

import psutil

from ..config.address import parse_url
from . import osfiles
from .osfiles import Unreadable

PROC = Path("/proc")

# These pass connections on to a server that is somewhere else.
_FORWARDERS = re.compile(
    r"(docker-proxy|com\.docker\..*|vpnkit.*|rootlessport|rootlesskit|conmon|slirp4netns|pasta.*"
    r"|gvproxy|wslrelay|ssh|sshd.*|socat|kubectl|nginx|haproxy|caddy|traefik|envoy|systemd.*)"
    r"(\.exe)?"
)


def find_server_processes(url: str, proc: Path = PROC) -> set[int]:
    """The pids at the root of the server. Raises Unreadable, with why there are none."""
    if not _is_local(url):
        raise Unreadable("the server is on another host")
    port = parse_url(url).port
    own = {pid for pid, forwards in _listeners(url).items() if not forwards}
    if found := own or _behind_docker_proxy(str(port), proc):
        return found
    raise Unreadable(f"the processes of the server on port {port} were not found")


def runs_on_this_host(url: str) -> bool:
    """A tunnel's port is local, and its server need not be. Another user's cannot be looked at."""
    try:
        return bool(find_server_processes(url))
    except Unreadable:
        return _is_local(url) and not _listeners(url)


def _is_local(url: str) -> bool:
    try:
        addresses = _addresses_of(url)
        own = {each.address for card in psutil.net_if_addrs().values() for each in card}
    except OSError:
        return False
    parsed = map(ipaddress.ip_address, addresses)
    return bool(addresses & own) or any(it.is_loopback or it.is_unspecified for it in parsed)


def _listeners(url: str) -> dict[int, bool]:
    """The pids on the address's port, and whether each only forwards."""
    try:
        port, addresses = parse_url(url).port, {"0.0.0.0", "::", *_addresses_of(url)}
        return {
            each.pid: bool(_FORWARDERS.fullmatch(psutil.Process(each.pid).name()))
            for each in psutil.net_connections("tcp")
            if each.status == psutil.CONN_LISTEN and each.pid and each.laddr
            if each.laddr.port == port and each.laddr.ip in addresses
        }
    except (psutil.Error, OSError):  # macOS shows sockets to root alone.
        return {}


def _addresses_of(url: str) -> set[str]:
    return {str(found[4][0]) for found in socket.getaddrinfo(parse_url(url).host, None)}


def _behind_docker_proxy(port: str, proc: Path) -> set[int]:
    """The proxy's arguments name the container's address, and its processes have that address.

    Any user may read both, though the proxy and the container are root's.
    """
    processes = list(proc.glob("[0-9]*"))
    for process in processes:
        program, *arguments = osfiles.read(process / "cmdline").split("\0")
        options = dict(zip([program, *arguments], arguments, strict=False))
        if Path(program).name == "docker-proxy" and options.get("-host-port") == port:
            with contextlib.suppress(KeyError):
                local = re.compile(rf"-- {re.escape(options['-container-ip'])}\s+/32 host LOCAL")
                inside = (it for it in processes if local.search(osfiles.read(it / "net/fib_trie")))
                if pids := {int(each.name) for each in inside}:
                    return pids
    return set()
