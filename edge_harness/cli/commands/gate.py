"""`edge-harness gate`"""

import argparse
import shutil
import subprocess
import sys
from contextlib import suppress
from typing import Any

import psutil

from ...bench.sweep import describe_speculation
from ...errors import BadInput, ExitStatus
from ...gate.gate import Gate
from ...gate.window import NoWindow
from ...routes.table import Config
from ...tables import as_message
from ..progress import showing_progress
from ..result import Result

_STANDARD_ERROR = 2
_STOP_TIMEOUT_S = 2


def gate(config: Config, arguments: argparse.Namespace) -> Result:
    command, status = arguments.watched, None
    program = shutil.which(command[0]) if command else None
    if command and not program:  # Fail now, not after a long wait for the window.
        raise BadInput(f'Command "{command[0]}" was not found. Give its full path after "--".')
    document: dict[str, Any] = {"command_status": None, "speculative": None}
    with showing_progress(), Gate.start(config.settings) as watcher:
        try:
            with watcher.open(entry_only=arguments.entry_only or not command) as window:
                before = watcher.server_activity
                if program:
                    status = _run([program, *command[1:]], arguments.json == "-")
        except NoWindow as error:
            assert watcher.window
            _print_status(f"edge-harness: {error}")
            document["error"] = {"code": error.code, "message": str(error)}
            return error.exit_status, {"window": watcher.window.to_json(), **document}
        if arguments.entry_only:
            watcher.sample_now()
        after = watcher.server_activity

    if speculation := before and after and after.speculation_since(before):
        _print_status(describe_speculation(speculation).capitalize())
    if status:
        _print_status(f"The command failed, with status {status}.")
    if "server" in window.busy_signals:
        _print_status("If the command itself sends requests to that server, pass --entry-only.")
    clean = "clean on entry" if window.entry_only else "clean"
    verdict = clean if window.clean else f"not clean: {'; '.join(window.reasons)}"
    _print_status(f"The window was {verdict} ({window}).")
    document |= {"command_status": status, "speculative": speculation}
    passed = window.clean and not status
    exit_status = ExitStatus.PASSED if passed else ExitStatus.FAILED
    return exit_status, {"window": window.to_json(), **document}


def _run(command: list[str], keep_stdout_free: bool) -> int:
    try:
        child = subprocess.Popen(command, stdout=_STANDARD_ERROR if keep_stdout_free else None)
    except OSError as error:
        raise BadInput(f"Cannot run {command[0]} ({error.strerror}). Check the file.") from None
    try:
        return child.wait()
    except BaseException:
        _stop_with_descendants(child.pid)
        raise


def _stop_with_descendants(pid: int) -> None:
    """Stop the command and what it started. Unlike Ctrl-C, SIGTERM reaches only this process."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        running = [root, *root.children(recursive=True)]
        for stop in (psutil.Process.terminate, psutil.Process.kill):
            for process in running:
                with suppress(psutil.Error):
                    stop(process)
            _, running = psutil.wait_procs(running, _STOP_TIMEOUT_S)


def _print_status(line: str) -> None:
    """Print to standard error, because the user's command owns standard output."""
    print(as_message(line), file=sys.stderr)
