"""`--ssh`: run a command on other hosts, side by side"""

import argparse
import logging
import re
import sys
import threading
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from ...backends.threads import in_daemon_thread
from ...config.cache import cache_folder
from ...config.profile import DEFAULT_PROFILE
from ...config.secrets import scrub_data, secret_values
from ...config.settings import Settings
from ...errors import BadInput, ExitStatus, HarnessError
from ...remote.agent.files import DigestCache
from ...remote.command_line import CommandLine
from ...remote.host_run import HostRun, SshJob
from ...results.history.writing import check_writable
from ...routes.table import Config
from ...tables import as_message, escape_controls, print_table
from ..progress import showing_progress
from ..result import Result

log = logging.getLogger(__name__)

_WORST_LAST = (ExitStatus.PASSED, ExitStatus.REFUSED, ExitStatus.FAILED, ExitStatus.BROKE)
_OUTCOMES = dict(zip(_WORST_LAST, ("passed", "refused", "did not pass", "broke"), strict=True))
_WRITE_RECORDS = ("accept", "parity", "bench", "ab")
_STOP_TIMEOUT_S = 30
# A name, an IPv6 address, or an ssh:// address with a port. None may start like an option.
_DESTINATION = re.compile(
    r"(ssh://)?([^\s:-][^\s:]*@)?(\w[\w.-]*|[0-9a-f]*:[0-9a-f]*:[\w.:%]*)(?(1)(:\d+)?)",
    re.IGNORECASE,
)


@showing_progress()
def run_on_hosts(config: Config, arguments: argparse.Namespace) -> Result:
    names = _host_names(config, arguments)
    job, is_single = _job(config, arguments, len(names) > 1), len(names) == 1
    printers = {host: _Printer("" if is_single else f"[{host}] ") for host in names}
    runs = [HostRun(host, name, job, printers[host].show) for host, name in names.items()]
    if not all(map(find_spec, ("uv", "rattler"))):
        raise BadInput("--ssh needs uv and py-rattler. Install edge-harness's ssh extra.")
    futures = {
        run: in_daemon_thread(partial(_run_one, run, printers[run.destination])) for run in runs
    }
    try:
        while wait(futures.values(), timeout=0.2).not_done:
            pass  # Windows notices Ctrl-C only between waits.
    except KeyboardInterrupt:
        log.info("Stopping, and fetching the finished records. Press Ctrl-C again to leave now.")
        wait([futures[run] for run in runs if run.interrupt()], _STOP_TIMEOUT_S)
        raise
    finally:
        for run in runs:
            run.cut()
        job.digests.save()
    results = {run.destination: it.result() for run, it in futures.items()}
    if is_single:
        return results[runs[0].destination]
    print()
    print_table([host, _outcome(*result)] for host, result in results.items())
    worst = max((status for status, _ in results.values()), key=_WORST_LAST.index)
    return worst, {"hosts": {host: document for host, (_, document) in results.items()}}


def _host_names(config: Config, arguments: argparse.Namespace) -> dict[str, str]:
    """Return each destination with its name in records: the destination without its user."""
    hosts = list(dict.fromkeys(arguments.ssh))
    for host in hosts:
        if not _DESTINATION.fullmatch(host):
            raise BadInput(
                "--ssh takes [USER@]HOST, as in pi@raspberrypi.local, with no password. "
                "Put a port and other options in your SSH configuration."
            )
    if hosts[1:] and "host" in config.given:
        raise BadInput("--host would give several hosts one name. Leave it out.")
    short = [host.removeprefix("ssh://").rpartition("@")[2] for host in hosts]
    return {
        host: it if short.count(it) == 1 else host for host, it in zip(hosts, short, strict=True)
    }


def _job(config: Config, arguments: argparse.Namespace, has_several_hosts: bool) -> SshJob:
    command, history = arguments.command, config.settings.history
    if command == "init":
        raise BadInput("init writes a project's files on this host. Leave out --ssh.")
    if arguments.ssh_config and not arguments.ssh_config.exists():
        raise BadInput(f"There is no file {arguments.ssh_config}. Check --ssh-config.")
    # argparse has no public list of a parser's options.
    flags = {
        name for it in arguments.parser._actions if it.nargs == 0 for name in it.option_strings
    }
    line = CommandLine(command, arguments.words, flags)
    if any(path.resolve() == history.resolve() for path in line.outputs):
        raise BadInput(f"The output would overwrite the history {history}. Name another file.")
    if command in _WRITE_RECORDS:
        check_writable(history)
    if not config.settings.host_profile and DEFAULT_PROFILE.exists():
        log.warning(
            "%s describes this host, so other hosts do not get it. To send it, pass "
            "--host-profile %s.",
            *[DEFAULT_PROFILE] * 2,
        )
    # The laptop's own workers must not get the settings that describe the board.
    loopback = Settings().worker_address
    settings = replace(
        config.settings, memory_limit=None, provider_dir=None, worker_address=loopback
    )
    digests = DigestCache(cache_folder() / "ssh" / "digests.json")
    uses_history = hasattr(arguments, "history")
    return SshJob(line, settings, uses_history, arguments.ssh_config, digests, has_several_hosts)


def _run_one(run: HostRun, printer: "_Printer") -> Result:
    """Run on one host. Its error is printed at once, and does not stop the other hosts."""
    try:
        try:
            return run.run()
        finally:
            printer.finish()
    except HarnessError as error:
        message = scrub_data(f"{run.destination}: {error}", secret_values())
        if not run.is_interrupted:
            print(as_message(f"edge-harness: {message}"), file=sys.stderr)
        return error.exit_status, {"error": {"code": error.code, "message": message}}


def _outcome(status: ExitStatus, document: dict[str, Any]) -> str:
    code = document.get("error", {}).get("code")
    known = {"host_unreachable": "not reached", "connection_lost": "connection lost"}
    return known.get(code, _OUTCOMES[status])


class _Printer:
    """Prints a host's output as it comes. With a prefix, it waits for whole lines."""

    _printing = threading.Lock()

    def __init__(self, prefix: str) -> None:
        self._prefix, self._streams = prefix, {"stdout": sys.stdout, "stderr": sys.stderr}
        self._unfinished = dict.fromkeys(self._streams, "")

    def show(self, stream: str, more: str) -> None:
        text = (self._unfinished[stream] + more).replace("\r\n", "\n")
        end = text.rfind("\n") + 1 if self._prefix else len(text.removesuffix("\r"))
        self._unfinished[stream] = text[end:]
        lines = escape_controls(text[:end]).splitlines(keepends=True)
        with self._printing:
            self._streams[stream].write("".join(self._prefix + line for line in lines))
            self._streams[stream].flush()

    def finish(self) -> None:
        for stream in self._streams:
            if self._unfinished[stream]:
                self.show(stream, "\n")
