"""Run the harness on the board, pass on its output and its requests, and stop it."""

from __future__ import annotations

import hmac
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO

from .link import AgentLink, CallFailed, LinkLost, start_thread

_STOP_TIMEOUT_S = 15
_LAST_OUTPUT_S = 2  # A process that the command left behind may hold the pipe open.


class BoardCommand:
    """The one command of a connection. machine/laptop.py is the harness's end of its requests."""

    def __init__(self, link: AgentLink) -> None:
        self._link, self._token = link, secrets.token_hex(16)
        self._process: subprocess.Popen[bytes] | None = None
        self._peers: set[socket.socket] = set()
        self._sending: set[str] = set()
        self._is_stopped, self._lock = False, threading.Lock()

    def run(
        self,
        command: list[str],
        folder: str,
        env: dict[str, str],
        link_variable: str,
        one_stream: bool,
    ) -> int:
        """Return the command's exit status. With `one_stream`, its output keeps its exact order."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        server = socket.create_server(("127.0.0.1", 0))
        address = f"{server.getsockname()[1]}:{self._token}"
        with self._lock:
            if self._is_stopped:
                raise InterruptedError("the run was stopped")
            process = self._process = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, **env, link_variable: address},
                bufsize=0,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if one_stream else subprocess.PIPE,
                start_new_session=True,
            )
        start_thread(self._accept, server)
        pipes = {"stdout": process.stdout, "stderr": process.stderr}
        forwarders = {
            name: start_thread(self._forward, name, it) for name, it in pipes.items() if it
        }
        status = process.wait()
        for name, thread in forwarders.items():
            thread.join(_LAST_OUTPUT_S)
            while name in self._sending:  # The link may be slow.
                thread.join(_LAST_OUTPUT_S)
        return status

    def stop(self) -> None:
        """Interrupt the harness, which stops its workers. Kill it if that takes too long."""
        with self._lock:
            self._is_stopped = True
            for peer in self._peers:  # The harness treats the end of a request like Ctrl-C.
                with suppress(OSError):
                    peer.shutdown(socket.SHUT_RDWR)
        if process := self._process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_TIMEOUT_S)
            with suppress(OSError):  # Each worker's guard then kills its worker.
                if sys.platform == "win32":
                    process.kill()
                else:
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _forward(self, name: str, pipe: IO[bytes]) -> None:
        while data := pipe.read(1 << 16):
            self._sending.add(name)
            self._link.notify("output", stream=name, data=data)
            self._sending.discard(name)

    def _accept(self, server: socket.socket) -> None:
        while True:
            start_thread(self._relay, server.accept()[0])

    def _relay(self, peer: socket.socket) -> None:
        """Send each line from the harness to the laptop, and return the laptop's answer."""
        with peer, peer.makefile("rb") as lines, suppress(OSError, LinkLost, CallFailed):
            if not hmac.compare_digest(lines.readline(64).strip(), self._token.encode()):
                return
            with self._lock:
                if self._is_stopped:
                    return
                self._peers.add(peer)
            try:
                for line in lines:
                    peer.sendall(self._link.call("request", data=line) + b"\n")
            finally:
                with self._lock:
                    self._peers.discard(peer)
