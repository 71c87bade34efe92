"""Start the agent on a host through the system's `ssh`, and end it."""

import shutil
import signal
import subprocess
import sys
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from ..config.cache import CACHE_VARIABLE
from ..errors import BadInput, HarnessError
from .agent.link import GREETING, AgentLink, start_thread

SILENCE_S = 60
"""Each end treats the connection as lost if it hears nothing for this long."""

_AGENT_MODULES = ("link", "files", "storage", "command", "main")
_PYTHONS = ("python3", "python", "py")
# The only text that the remote shell sees. sh, cmd.exe and PowerShell all read it the same way.
_REMOTE_COMMAND = '{} -I -c "import sys;exec(sys.stdin.buffer.readline())"'
_LOADER = """
import sys, types
if sys.version_info < (3, 8):
    sys.exit("This Python is older than 3.8.")
sys.modules["edge_agent"] = types.ModuleType("edge_agent")
for name, source in {sources!a}:
    module = sys.modules["edge_agent." + name] = types.ModuleType("edge_agent." + name)
    module.__package__ = "edge_agent"
    exec(compile(source, name, "exec"), vars(module))
module.main({variable!a}, {silence_s!a})
"""
_SSH_FAILED = 255
_CONNECT_TIMEOUT_S = 20
_EXIT_TIMEOUT_S = 20
_LAST_WORDS_S = 1


class HostUnreachable(HarnessError):
    code = "host_unreachable"


class SshConnection:
    """One host's connection. Host keys, users, ports and jump hosts are left to `ssh`."""

    def __init__(self, destination: str, config_file: Path | None) -> None:
        if not (ssh := shutil.which("ssh")):
            raise BadInput('--ssh needs the "ssh" command. Install the OpenSSH client.')
        self._ssh = [ssh, *(["-F", str(config_file)] if config_file else [])]
        self._destination = destination
        self._process: subprocess.Popen[bytes] | None = None
        self._errors: deque[str] = deque(maxlen=20)
        self._is_cut = False

    def open(self) -> AgentLink:
        """Return the link to a new agent."""
        options, problems = self._options(), []
        for python in _PYTHONS:
            if link := self._start(options, python):
                start_thread(self._cut_when_lost, link)
                return link
            assert self._process
            if self._process.returncode == _SSH_FAILED or self._is_cut:
                raise HostUnreachable(
                    f"Cannot connect: {self.last_words()} "
                    f'Check that "ssh {self._destination}" works.'
                )
            problems.append(f"{python}: {self.last_words()}")
        raise HostUnreachable(
            "The host needs Python 3.8 or later on its PATH, and a cache that it can write to.\n"
            + "\n".join(problems)
        )

    def last_words(self) -> str:
        """Return the end of what `ssh` and the remote shell wrote to standard error."""
        return " ".join(list(self._errors)[-3:]).rstrip(".") + "." if self._errors else ""

    def close(self) -> None:
        """Close the agent's input, which ends it, and wait for that."""
        if (process := self._process) and process.stdin:
            with suppress(OSError):
                process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_TIMEOUT_S)
            self.cut()

    def cut(self) -> None:
        """End `ssh` now. The agent notices that, and stops the run."""
        self._is_cut = True
        if process := self._process:
            process.terminate()  # This lets ssh restore the terminal after a password prompt.
            with suppress(subprocess.TimeoutExpired):
                process.wait(_LAST_WORDS_S)
            process.kill()
            process.wait()
            self._reading_errors.join(_LAST_WORDS_S)

    def _cut_when_lost(self, link: AgentLink) -> None:
        """Free a thread that is still writing to a connection that has fallen silent."""
        link.lost.wait()
        self._reading_errors.join(_LAST_WORDS_S)
        self.cut()

    def _options(self) -> list[str]:
        # No terminal, which would alter bytes. The board gets neither the SSH agent nor X11.
        options = ["-T", "-a", "-x", "-o", "RemoteCommand=none"]
        listing = [*self._ssh, "-G", "--", self._destination]
        configured = subprocess.run(listing, input=b"", capture_output=True).stdout.splitlines()
        if b"connecttimeout none" in configured:
            options += ["-o", f"ConnectTimeout={_CONNECT_TIMEOUT_S}"]
        return options

    def _start(self, options: list[str], python: str) -> AgentLink | None:
        process = _start_without_ctrl_c(
            [*self._ssh, *options, "--", self._destination, _REMOTE_COMMAND.format(python)]
        )
        assert process.stdin and process.stdout and process.stderr  # noqa: PT018
        self._errors.clear()
        self._reading_errors = start_thread(self._read_errors, process.stderr)
        self._process = process
        if self._is_cut:
            process.terminate()
        with suppress(OSError):
            process.stdin.write(_agent_source())
            process.stdin.flush()
        if any(line.strip() == GREETING for line in process.stdout):
            return AgentLink(process.stdout, process.stdin, SILENCE_S)
        for pipe in (process.stdin, process.stdout):
            with suppress(OSError):
                pipe.close()
        process.wait()
        self._reading_errors.join(_LAST_WORDS_S)
        return None

    def _read_errors(self, pipe: IO[bytes]) -> None:
        with pipe:
            self._errors.extend(filter(None, (it.decode(errors="replace").strip() for it in pipe)))


def _start_without_ctrl_c(command: list[str]) -> "subprocess.Popen[bytes]":
    """Start `ssh` so that it outlives Ctrl-C, to fetch the last records, but can still prompt."""
    pipe, flags = subprocess.PIPE, getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    with ExitStack() as restore:
        if sys.platform != "win32":  # The child inherits this thread's mask.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, creationflags=flags)


def _agent_source() -> bytes:
    """Return one line of Python that runs the agent."""
    folder = Path(__file__).with_name("agent")
    sources = [(name, (folder / f"{name}.py").read_text("utf-8")) for name in _AGENT_MODULES]
    loader = _LOADER.format(sources=sources, variable=CACHE_VARIABLE, silence_s=SILENCE_S)
    return f"exec({loader!a})\n".encode()
