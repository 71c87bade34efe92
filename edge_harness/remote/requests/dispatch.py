"""Pass each of a board's requests to its handler, and turn the result or the error into JSON."""

import json
import re
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from ...config.secrets import scrub_data, secret_values
from ...config.settings import Settings
from ...errors import BadInput, Refusal, Refused
from ...machine.laptop import ERROR_TYPES
from ...routes.registry import installed_routes
from ...routes.route import BOARD_PROCESSOR, PHONEMISER
from ...routes.setup import pinned_requirements
from ...worker.wire.protocol import to_json
from ..agent.link import CallFailed
from ..board import Board
from ..installing import describe_python, install_conda, install_wheels
from ..packages import BoardPython, WheelSet
from .exports import ExportRequests
from .files import FileRequests
from .references import ReferenceRequests
from .work_loop import WorkLoop

_LLAMA_CPP = re.compile(r"llama\.cpp \* \w+\*")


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
        _refuse_unknown(wanted := WheelSet(**wheels))
        install_wheels(self._board, wanted, describe_python(self._board, python), folder)

    def install_conda(self, spec: str, folder: str, nvidia_driver: str | None) -> None:
        if not _LLAMA_CPP.fullmatch(spec):  # A spec can also name a URL or a local file.
            raise BadInput(f"No route on the laptop is set up with {spec!r:.80}.")
        install_conda(self._board, spec, self._python, folder, nvidia_driver)


def _refuse_unknown(wheels: WheelSet) -> None:
    """Refuse what no route lists, since it could make uv read files or run code here."""
    routes = [*installed_routes().values(), BOARD_PROCESSOR, PHONEMISER]
    known = {
        word
        for it in routes
        for word in (*pinned_requirements(it), *it.requirements_without_deps, *it.uv_options)
    }
    for word in (*wheels.requirements, *wheels.without_deps, *wheels.uv_options):
        if word not in known:
            raise BadInput(f"No route on the laptop is set up with {word!r:.80}.")


def _describe(error: Exception) -> dict[str, Any]:
    if isinstance(error, CallFailed | OSError):
        message = f"Cannot copy files between the laptop and the board ({error})."
        error = Refused(Refusal("transfer_failed", message, "Check the free disk space on both."))
    if isinstance(error, Refused):
        return {"refusals": list(map(asdict, error.refusals))}
    if kind := next((it for it in ERROR_TYPES if isinstance(error, it)), None):
        return {"error": kind.__name__, "message": str(error)}
    return {"error": "", "message": "On the laptop: " + "".join(traceback.format_exception(error))}
