"""The entry point, which turns each result or error into output and an exit status."""

import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import asdict
from typing import Any, cast

from ..config.interrupts import stop_signals_as_ctrl_c
from ..config.secrets import scrub_data, secret_values
from ..config.settings import OPTIONS, dashed
from ..errors import BadInput, ExitStatus, HarnessError, Refused
from ..machine.laptop import LINK_VARIABLE
from ..tables import as_message
from .output_files import JsonTarget
from .parser import COMMANDS, ON_OTHER_HOSTS, JsonTargetIsInput, build_parser, output_parser
from .result import Result
from .streams import EscapingStream, SafeStream

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    stdout, stderr = SafeStream(sys.stdout), SafeStream(sys.stderr)
    with ExitStack() as stack:
        stack.callback(stdout.finish)
        stack.callback(stderr.finish)
        stack.enter_context(redirect_stdout(stdout))
        stack.enter_context(redirect_stderr(stderr))
        stack.enter_context(stop_signals_as_ctrl_c())
        return _run(argv, stdout)


def _run(argv: Sequence[str] | None, stdout: SafeStream) -> int:
    target = None
    status: int
    try:
        name = output_parser().parse_known_args(argv)[0].json
        target = None if name is None else JsonTarget(name)
        status, document = _dispatch(argv, target)
        stdout.flush()
    except (Exception, KeyboardInterrupt) as error:
        status, document = _report(error)
        if isinstance(error, JsonTargetIsInput) and target and target.has_content:
            target = None  # The user probably meant this file as the input.
    if stdout.error:
        document = _report_lost_output(stdout.error) | document
    was_lost = bool(stdout.error)
    try:
        if target:
            target.write(document)
    except (Exception, KeyboardInterrupt) as error:
        failure, _ = _report(error)
        return status or failure
    if stdout.error and not was_lost:
        _report_lost_output(stdout.error)
    return status or (ExitStatus.REFUSED if stdout.error else status)


def _dispatch(argv: Sequence[str] | None, target: JsonTarget | None) -> Result:
    arguments = build_parser().parse_args(argv)
    from ..routes.table import load_config

    given = {name: value for name, value in vars(arguments).items() if name in OPTIONS}
    if arguments.ssh:
        given.pop("route", None)  # The other host's profile may define it.
    config = load_config(given, lambda name: f"--{dashed(name)}")
    if target:
        named = [it for name, it in vars(arguments).items() if name not in ("json", "command")]
        paths = [each for it in named for each in (it if isinstance(it, list) else [it])]
        if target.is_among([config.settings.history, config.settings.hardware, *paths]):
            raise JsonTargetIsInput(
                f"--json would overwrite {target.name}, which the command uses. Name another file."
            )
        target.mark_unfinished()
    command = COMMANDS[arguments.command]
    if arguments.ssh:
        command, arguments.words = ON_OTHER_HOSTS, list(sys.argv[1:] if argv is None else argv)
    elif arguments.ssh_config:
        raise BadInput("--ssh-config needs --ssh HOST.")
    elif LINK_VARIABLE in os.environ:
        from .on_board import prepare_board

        prepare_board(config, arguments)
    module, _, function = command.handler.partition(".")
    handler = getattr(importlib.import_module(f".commands.{module}", __package__), function)
    output = sys.stderr if arguments.json == "-" else sys.stdout
    with redirect_stdout(output if command.prints_colour else EscapingStream(output)):
        return cast(Result, handler(config, arguments))


def _report(error: BaseException) -> tuple[int, dict[str, Any]]:
    """Print the error. Return its exit status and its JSON document."""
    if isinstance(error, KeyboardInterrupt):
        return _INTERRUPTED, _error("interrupted", "The run was interrupted.")
    if isinstance(error, RecursionError):
        error = BadInput("An input is nested too deeply. Check the files that the command reads.")
    if not isinstance(error, HarnessError):
        _print("".join(traceback.format_exception(error)).rstrip())
        return ExitStatus.BROKE, _error("harness_broke", repr(error))
    _print(f"edge-harness: {error}")
    document = _error(error.code, str(error))
    if isinstance(error, Refused):
        document["refusals"] = [asdict(refusal) for refusal in error.refusals]
    return error.exit_status, document


def _report_lost_output(error: OSError) -> dict[str, Any]:
    message = f"Cannot write to standard output ({error.strerror}). The command ran without it."
    _print(f"edge-harness: {message}")
    return _error("output_closed", message)


def _error(code: str, message: str) -> dict[str, Any]:
    return {"error": {"code": code, "message": scrub_data(message, secret_values())}}


def _print(message: str) -> None:
    print(as_message(scrub_data(message, secret_values())), file=sys.stderr)
