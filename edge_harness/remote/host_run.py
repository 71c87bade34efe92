"""Run one command on one host: connect, install, send, run, and fetch the results."""

import codecs
import json
import logging
import os
import re
import shutil
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..config.settings import Settings
from ..errors import BadInput, ExitStatus, HarnessError
from ..machine.laptop import LINK_VARIABLE
from .agent.files import DigestCache
from .agent.link import AgentLink, CallFailed, LinkLost, start_thread
from .board import Board
from .command_line import CommandLine
from .connection import HostUnreachable, SshConnection
from .installing import describe_python, install_harness
from .records import fetch_records, history_on
from .requests.dispatch import BoardRequests

log = logging.getLogger(__name__)

_CLOCK_TOLERANCE_S = 60
_SPANS = (("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1))


class ConnectionLost(HostUnreachable):
    code = "connection_lost"


class RunDied(HarnessError):
    code, exit_status = "harness_broke", ExitStatus.BROKE


@dataclass(frozen=True)
class SshJob:
    """What all the hosts of a command share."""

    line: CommandLine
    settings: Settings
    uses_history: bool
    ssh_config: Path | None
    digests: DigestCache
    has_several_hosts: bool


class HostRun:
    def __init__(
        self, destination: str, host_name: str, job: SshJob, show: Callable[[str, str], None]
    ) -> None:
        """`show` gets the name of a standard stream, and the next part of the host's output."""
        self.destination, self._host_name, self._job, self._show = destination, host_name, job, show
        self._connection = SshConnection(destination, job.ssh_config)
        self._decoders = defaultdict[str, codecs.IncrementalDecoder](
            partial(codecs.getincrementaldecoder("utf-8"), "replace")
        )
        self._link: AgentLink | None = None
        self._is_running, self._changing = False, threading.Lock()
        self.is_interrupted = False

    def run(self) -> tuple[ExitStatus, dict[str, Any]]:
        """Return the command's exit status and its JSON document."""
        for path, option in self._job.line.outputs.items():
            # Earlier files in the folder would be taken for this run's.
            if option == "--output" and any((target := self._target_of(path)).glob("*")):
                raise BadInput(f"{target} is not empty. Name a new folder as --output.")
        try:
            link = self._link = self._connection.open()
            link.start({})
            return self._run_on(Board(self.destination, link, self._job.digests), link)
        except LinkLost:
            self._connection.cut()
            raise ConnectionLost(
                " ".join(filter(None, ["The connection was lost.", self._connection.last_words()]))
                + " The host stops the run. Your next command with --ssh for this host fetches "
                "the records that were finished."
            ) from None
        except (CallFailed, OSError) as error:
            raise HarnessError(
                f"Cannot copy files or start the run ({error}). "
                "Check the files and the free disk space, on both hosts."
            ) from None
        finally:
            self._connection.close()

    def interrupt(self) -> bool:
        """Stop the run. Return whether it had started, and so `run` still has records to fetch."""
        with self._changing:
            self.is_interrupted = True
            if self._is_running:
                start_thread(self._ask_to_stop)
            else:
                self._connection.cut()
            return self._is_running

    def cut(self) -> None:
        self._connection.cut()

    def _ask_to_stop(self) -> None:
        assert self._link
        with suppress(LinkLost, CallFailed):
            self._link.call("stop")

    def _run_on(self, board: Board, link: AgentLink) -> tuple[ExitStatus, dict[str, Any]]:
        job, result = self._job, f"{board.scratch}/result.json"
        _warn_of_clock(board)
        fetch_records(board, job.settings.history, " of an earlier run")
        python = describe_python(board)
        command = [*install_harness(board, python), *job.line.command.split(), f"--json={result}"]
        if job.uses_history:
            command.append(f"--history={history_on(board, job.settings.history)}")
        if "host-profile" not in job.line.named:
            command.append(f"--host-profile={board.profile}")
        self._send_inputs(board)
        with ExitStack() as end:
            welcome = {"host_name": self._host_name, "route_choices": job.line.route_choices}
            requests = BoardRequests(board, python, welcome, job.settings, end)
            link.handlers |= {"request": requests.answer, "output": partial(self._output, board)}
            with self._changing:
                self._is_running = not self.is_interrupted
            status = board.call(
                "run",
                command=[*command, *job.line.words(board.mirrored)],
                folder=board.mirrored(Path.cwd()),
                env={"COLUMNS": str(shutil.get_terminal_size().columns)},
                link_variable=LINK_VARIABLE,
                one_stream=_streams_go_to_one_place(),
            )
        fetch_records(board, job.settings.history)
        fetched = self._fetch_outputs(board)
        document = board.with_local_paths(_read_result(board, result, status))
        return _exit_status(status), document | ({"fetched": fetched} if fetched else {})

    def _output(self, board: Board, stream: str, data: bytes) -> None:
        self._show(stream, board.shortened(self._decoders[stream].decode(data)))

    def _send_inputs(self, board: Board) -> None:
        for path in self._job.line.outputs:  # An earlier output must not pass for this run's.
            board.call("remove", path=board.mirrored(path))
            board.send(path.parent, [], board.mirrored(path.parent))
        names = defaultdict[Path, list[str]](list)
        for path in dict.fromkeys(self._job.line.inputs):
            if path.is_dir():
                board.send(path, None, board.mirrored(path), str(path))
            elif path.exists():
                names[path.parent].append(path.name)
            else:
                board.call("remove", path=board.mirrored(path))
        for folder, files in names.items():
            board.send(folder, files, board.mirrored(folder))

    def _target_of(self, output: Path) -> Path:
        if not self._job.has_several_hosts:
            return output
        host = re.sub(r"[^\w.-]", "_", self._host_name)
        return output.parent / f"{output.stem}.{host}{output.suffix}"

    def _fetch_outputs(self, board: Board) -> list[Path]:
        fetched = []
        for path in self._job.line.outputs:
            there, target = board.mirrored(path), self._target_of(path)
            if board.digests_in(board.mirrored(path.parent), [path.name]):
                board.fetch(there, target)
            elif files := board.digests_in(there, None):
                for name, digest in files.items():
                    if not board.is_copy(target, {name: digest}):  # The folder may hold an input.
                        board.fetch(f"{there}/{name}", target / name)
            else:
                continue
            log.info("%s: fetched %s", board.name, target)
            fetched.append(target)
        return fetched


def _streams_go_to_one_place() -> bool:
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except (OSError, ValueError):
        return False


def _warn_of_clock(board: Board) -> None:
    ahead_s = board.call("time") - time.time()
    if abs(ahead_s) > _CLOCK_TOLERANCE_S:
        unit, span_s = next(it for it in _SPANS if abs(ahead_s) >= 2 * it[1])
        log.warning(
            "%s: its clock is %.0f %s %s this host's. The records get this host's time.",
            *(board.name, abs(ahead_s) / span_s, unit, "ahead of" if ahead_s > 0 else "behind"),
        )


def _read_result(board: Board, path: str, status: int) -> dict[str, Any]:
    with suppress(CallFailed, ValueError):
        document: dict[str, Any] = json.loads(b"".join(board.read(path)))
        if status >= 0 and document.get("error", {}).get("code") != "unfinished":
            return document
    how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    raise RunDied(
        f"The harness there {how}, and left no result. The host may have run out of memory. "
        f"If the harness does not start, delete {board.cache}/ssh/envs there."
    )


def _exit_status(status: int) -> ExitStatus:
    """Return the board's status. A run that someone interrupted there counts as refused."""
    return ExitStatus(status) if status in list(ExitStatus) else ExitStatus.REFUSED
