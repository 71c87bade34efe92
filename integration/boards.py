"""Boards for the tests of --ssh. Each is a real sshd on a loopback port, with its own home."""

import getpass
import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.commands import eventually, is_alive

# A board must work without a package index or the hub.
OFFLINE = {"PIP_NO_INDEX": "1", "UV_OFFLINE": "1", "HF_HUB_OFFLINE": "1"}


@dataclass(frozen=True)
class Board:
    name: str
    home: Path

    @property
    def cache(self):
        return self.home / ".cache" / "edge-harness"

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("HOME") == str(self.home) and is_alive(process):
                    found.append(process)
        return found

    def commands(self):
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                found.append(" ".join(process.cmdline()))
        return found


class Lab:
    """The servers, and an SSH configuration that reaches only them."""

    def __init__(self, folder, environment, stack):
        self.folder, self.environment, self._stack = folder, environment, stack
        self.config, self.known_hosts = folder / "ssh_config", folder / "known_hosts"
        for key in ("user_key", "host_key"):
            subprocess.run(
                ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True
            )
        self.config.write_text(
            f"HostName 127.0.0.1\nUser {getpass.getuser()}\nBatchMode yes\n"
            f"IdentityFile {folder}/user_key\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"StrictHostKeyChecking yes\nUserKnownHostsFile {self.known_hosts}\n"
            "GlobalKnownHostsFile /dev/null\n"
        )
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)

    def add_board(self, name, home=None, shell=None, is_known=True, **variables):
        """Start a board whose only program is Python 3.10. `shell` runs each command instead."""
        home = home or self.folder / name
        (home / "bin").mkdir(parents=True, exist_ok=True)
        if not (python := home / "bin/python3").exists():
            python.symlink_to(self.environment / "python/bin/python3")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        env = {"HOME": home, "PATH": home / "bin", **OFFLINE, **variables}
        config = self.folder / f"{name}.sshd_config"
        config.write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {self.folder}/host_key\nPidFile none\n"
            f"AuthorizedKeysFile {self.folder}/user_key.pub\nStrictModes no\nUsePAM no\n"
            "PasswordAuthentication no\nPermitUserRC no\n"
            f"SetEnv {' '.join(f'{key}={value}' for key, value in env.items())}\n"
            + (f'ForceCommand {shell} "$SSH_ORIGINAL_COMMAND"\n' if shell else "")
        )
        log = self.folder / f"{name}.log"
        sshd = self.environment / "root/usr/sbin/sshd"
        server = self._stack.enter_context(subprocess.Popen([sshd, "-D", "-f", config, "-E", log]))
        self._stack.callback(server.terminate)
        assert eventually(lambda: log.exists() and "listening" in log.read_text(), 60)
        self._name_port(name, port)
        if is_known:
            with self.known_hosts.open("a") as file:
                file.write(f"[127.0.0.1]:{port} {(self.folder / 'host_key.pub').read_text()}")
        return Board(name, home)

    def add_dead_host(self, name):
        """Name a port that stays reserved, and refuses connections."""
        reserved = self._stack.enter_context(socket.socket())
        reserved.bind(("127.0.0.1", 0))
        self._name_port(name, reserved.getsockname()[1])

    def options(self, *hosts):
        return [f"--ssh-config={self.config}", *(f"--ssh={it}" for it in hosts)]

    def _name_port(self, name, port):
        with self.config.open("a") as file:
            file.write(f"Host {name}\n  Port {port}\n")


@contextmanager
def lab_in(folder, environment):
    with ExitStack() as stack:
        yield Lab(folder, environment, stack)
