"""Pass each of a board's requests to its handler, and turn the result or the error into JSON."""

import json
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from ...config.secrets import scrub_data, secret_values
from ...config.settings import Settings
from ...errors import Refusal, Refused
from ...machine.laptop import ERROR_TYPES
from ...worker.wire.protocol import to_json
from ..agent.link import CallFailed
from ..board import Board
from ..installing import describe_python, install_conda, install_wheels
from ..packages import BoardPython, WheelSet
from .exports import ExportRequests
from .files import FileRequests
from .references import ReferenceRequests
from .work_loop import WorkLoop


class BoardRequests:
    def __init__(
        self,
        board: Board,
        python: BoardPython,
        welcome: dict[str, Any],
        settings: Settings,
        end: ExitStack,
    ) -> None:
        """`end` stops the laptop's workers, and removes their files, when it closes."""
        self._board, self._python, self._welcome = board, python, welcome
        files = FileRequests(board, end)
        loop = end.enter_context(WorkLoop())
        exports = ExportRequests(board, files, loop, settings)
        references = ReferenceRequests(board, files, loop, settings)
        handlers: list[Callable[..., Any]] = [self.hello, self.install_wheels, self.install_conda]
        handlers += [*files.handlers(), *exports.handlers(), *references.handlers()]
        self._handlers = {each.__name__: each for each in handlers}

    def answer(self, data: bytes) -> bytes:
        try:
            request, arguments = json.loads(data)
            return to_json({"value": self._handlers[request](**arguments)}).encode()
        except Exception as error:
            return to_json(scrub_data(_describe(error), secret_values())).encode()

    def hello(self) -> dict[str, Any]:
        return {**self._welcome, "time": time.time(), "board_python": self._python.executable}

    def install_wheels(self, wheels: dict[str, Any], python: str, folder: str) -> None:
        base = describe_python(self._board, python)
        install_wheels(self._board, WheelSet(**wheels), base, folder)

    def install_conda(self, spec: str, folder: str, nvidia_driver: str | None) -> None:
        install_conda(self._board, spec, self._python, folder, nvidia_driver)


def _describe(error: Exception) -> dict[str, Any]:
    if isinstance(error, CallFailed | OSError):
        message = f"Cannot copy files between the laptop and the board ({error})."
        error = Refused(Refusal("transfer_failed", message, "Check the free disk space on both."))
    if isinstance(error, Refused):
        return {"refusals": list(map(asdict, error.refusals))}
    if kind := next((it for it in ERROR_TYPES if isinstance(error, it)), None):
        return {"error": kind.__name__, "message": str(error)}
    return {"error": "", "message": "On the laptop: " + "".join(traceback.format_exception(error))}
