"""An interpreter's version, platform and packages, as the interpreter itself reports them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ...errors import HarnessError
from ...worker import describe as script
from .answer import NoAnswer, ask
from .interpreter import Interpreter

_PROCESSORS = {"amd64": "x86_64", "aarch64": "arm64"}


@dataclass(frozen=True)
class PythonDescription:
    version: tuple[int, int]
    system: str
    machine: str
    packages: dict[str, str]
    import_problem: str | None

    @property
    def python(self) -> str:
        return "{}.{}".format(*self.version)

    @property
    def platform(self) -> str:
        """The system and the processor, named as in `Wheels.platforms`."""
        return f"{self.system} {_PROCESSORS.get(self.machine, self.machine)}"

    def __str__(self) -> str:
        return f"Python {self.python} on {self.platform}"


def describe(
    python: Interpreter, variables: Mapping[str, str], timeout_s: float, modules: Sequence[str] = ()
) -> PythonDescription:
    """Start the interpreter and import `modules` in it. Raise NoAnswer with the reason."""
    try:
        command = python.command(Path(script.__file__), *modules)
        env = python.environment(variables)
        answer = ask(command, env, "", script.DESCRIPTION_PREFIX, timeout_s)
        return msgspec.json.decode(answer, type=PythonDescription)
    except TimeoutError:
        raise NoAnswer(f"it did not answer within {timeout_s:g} s") from None
    except (OSError, ValueError, HarnessError) as error:
        raise NoAnswer(f"it cannot be started ({error})") from None
