"""The entry point, which turns each result or error into output and an exit status."""

import importlib
import io
import json
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from ..config.settings import OPTIONS, dashed
from ..errors import BadInput, ExitStatus, HarnessError, Refused
from .parser import COMMANDS, JsonTargetIsInput, build_parser, output_parser
from .result import Result

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A model's text may not fit a console's encoding.
            stream.reconfigure(errors="replace")
    target = None
    status: int
    try:
        target = _writable(output_parser().parse_known_args(argv)[0].json)
        status, document = _dispatch(argv, quiet_stdout=target == "-")
    except HarnessError as error:
        print(f"edge-harness: {error}", file=sys.stderr)
        status, document = error.exit_status, _error(error.code, error)
        if isinstance(error, JsonTargetIsInput) and target and target != "-":
            # Do not overwrite a file with content: the user probably meant it as the input.
            target = None if Path(target).stat().st_size else target
        if isinstance(error, Refused):
            document["refusals"] = [asdict(refusal) for refusal in error.refusals]
    except KeyboardInterrupt:
        status, document = _INTERRUPTED, _error("interrupted", "The run was interrupted.")
    except BrokenPipeError:  # For example, the output was piped to `head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status, document = ExitStatus.REFUSED, _error("output_closed", "The output was closed.")
    except Exception as error:
        traceback.print_exc()
        status, document = ExitStatus.BROKE, _error("harness_broke", repr(error))
    if target and not _write(target, document):
        return status or ExitStatus.REFUSED
    return status


def _dispatch(argv: Sequence[str] | None, quiet_stdout: bool) -> Result:
    arguments = build_parser().parse_args(argv)
    from ..routes.table import load_config

    given = {name: value for name, value in vars(arguments).items() if name in OPTIONS}
    config = load_config(given, lambda name: f"--{dashed(name)}")
    if arguments.json and Path(arguments.json).resolve() == config.settings.history.resolve():
        raise JsonTargetIsInput("--json would overwrite the history. Name another file.")
    module, _, function = COMMANDS[arguments.command].handler.partition(".")
    handler = getattr(importlib.import_module(f".commands.{module}", __package__), function)
    with redirect_stdout(sys.stderr if quiet_stdout else sys.stdout):
        return cast(Result, handler(config, arguments))


def _error(code: str, message: object) -> dict[str, Any]:
    return {"error": {"code": code, "message": str(message)}}


def _writable(target: str | None) -> str | None:
    """Check that the --json file can be written, before a long run starts. Return `target`."""
    if target is not None and target != "-":
        try:
            if _contains_other_data(Path(target)):
                raise BadInput(
                    f"--json takes the file to write, and {target} contains other data. "
                    'Name another file, or pass "--json -".'
                )
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            Path(target).open("ab").close()
        except (OSError, ValueError) as error:
            raise BadInput(f"Cannot write --json {target} ({error}). Name another file.") from None
    return target


def _contains_other_data(path: Path) -> bool:
    """Return whether the file contains something other than a result, such as a graph."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.readline(16).strip()
    is_history = start.startswith(b'{"schema"')
    return is_history or (path.suffix.lower() != ".json" and start not in (b"", b"{"))


def _write(target: str, document: dict[str, Any]) -> bool:
    """Write the --json document. Return whether the write succeeded."""
    from ..results.record import to_json

    # ASCII output can be printed in any console encoding.
    text = json.dumps(json.loads(to_json(document)), indent=2)
    try:
        if target == "-":
            print(text, flush=True)
        else:
            Path(target).write_text(text + "\n")
    except OSError as error:
        print(f"edge-harness: cannot write --json {target} ({error.strerror}).", file=sys.stderr)
        return False
    return True
