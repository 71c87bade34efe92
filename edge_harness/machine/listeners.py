"""Find the processes of the server under test from its address, even inside a container."""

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
_LISTENING = "0A"  # A socket's state in /proc/net/tcp.

# These programs forward connections to a server that runs elsewhere.
_FORWARDERS = re.compile(
    r"(docker-proxy|com\.docker\..*|vpnkit.*|rootlessport|rootlesskit|conmon|slirp4netns|pasta.*"
    r"|gvproxy|wslrelay|ssh|sshd.*|socat|kubectl|nginx|haproxy|caddy|traefik|envoy|systemd.*)"
    r"(\.exe)?"
)


def find_server_processes(url: str, proc: Path = PROC) -> set[int]:
    """Return the pids of the server's root processes. Raise Unreadable if none is found."""
    if not _is_local(url):
        raise Unreadable("the server is on another host")
    port, listeners = parse_url(url).port, _listeners(url)
    own = {pid for pid, forwards in listeners.items() if not forwards}
    if found := own or _behind_docker_proxy(str(port), proc):
        return found
    if not listeners and (found := _of_a_service_account(url, proc)):
        return found
    raise Unreadable(f"the processes of the server on port {port} were not found")


def runs_on_this_host(url: str) -> bool:
    """Return whether the server runs on this host.

    A tunnel has a local port, but its server may be remote. A local port with no visible listener
    counts as local, because another user's processes cannot be inspected.
    """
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
    """Map each pid that listens on the URL's port to whether it only forwards connections."""
    try:
        port, addresses = parse_url(url).port, {"0.0.0.0", "::", *_addresses_of(url)}
        return {
            each.pid: bool(_FORWARDERS.fullmatch(psutil.Process(each.pid).name()))
            for each in psutil.net_connections("tcp")
            if each.status == psutil.CONN_LISTEN and each.pid and each.laddr
            if each.laddr.port == port and each.laddr.ip in addresses
        }
    except (psutil.Error, OSError):  # On macOS, only root can list sockets.
        return {}


def _addresses_of(url: str) -> set[str]:
    return {str(found[4][0]) for found in socket.getaddrinfo(parse_url(url).host, None)}


def _of_a_service_account(url: str, proc: Path) -> set[int]:
    """Return the root process of the account that owns the port, if it has only one.

    Linux hides which of another user's processes has a socket, but shows the socket's owner. An
    account with a single process tree, such as Ollama's, runs nothing but the server.
    """
    port, tables = parse_url(url).port, (osfiles.read(proc / "net" / it) for it in ("tcp", "tcp6"))
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    owners = {row[7] for row in rows if row[3] == _LISTENING and row[1].endswith(f":{port:04X}")}
    if len(owners) != 1 or "0" in owners:
        return set()
    parents = {}
    for status in proc.glob("[0-9]*/status"):
        if owners.intersection(osfiles.entry(status, "Uid").split()[:1]):
            if _FORWARDERS.fullmatch(osfiles.entry(status, "Name")):
                return set()
            parents[status.parent.name] = osfiles.entry(status, "PPid")
    roots = {int(pid) for pid, parent in parents.items() if parent not in parents}
    return roots if len(roots) == 1 else set()


def _behind_docker_proxy(port: str, proc: Path) -> set[int]:
    """Return the pids in the container that docker-proxy forwards this port to.

    The proxy's arguments give the container's IP address, and /proc shows which processes have
    that address. Any user can read both, although root owns the proxy and the container.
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
