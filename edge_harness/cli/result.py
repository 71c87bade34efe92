"""The return type of a command: the exit status, and the document for --json."""

from typing import Any

from ..errors import ExitStatus

Result = tuple[ExitStatus, dict[str, Any]]
