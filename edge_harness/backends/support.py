"""Read which models a runtime supports from its source files, without importing the runtime."""

import contextlib
import re

from ..models.checkpoint import Checkpoint
from ..planning.support import UNCHECKED, Support
from ..routes.interpreters.inspections import installed
from ..routes.interpreters.interpreter import Interpreter

_USE_A_SERVER = "Start a server for the model yourself, and pass the server's address with --url."
# transformers loads these families, but the worker cannot pass their cache from step to step.
_OTHER_CACHES = """
    blt cpmant gemma4_assistant gemma4_unified_assistant openai-gpt prophetnet recurrent_gemma
    reformer rwkv xlm xlnet
    """
WITHOUT_STANDARD_CACHE = frozenset(_OTHER_CACHES.split())


def read_source(python: Interpreter | None, file: str) -> str:
    """Return the text of a file in the interpreter's packages, or "" if there is no such file."""
    for path in installed(python, file) if python else ():
        with contextlib.suppress(OSError):
            return path.read_text(encoding="utf-8", errors="replace")
    return ""


def table_in(source: str, name: str) -> str:
    """Return the source of the top-level table `name`, or "" if there is none."""
    found = re.search(rf"^{name}\b[^\n]*[({{]$(.*?)^[)}}]", source, re.MULTILINE | re.DOTALL)
    return found[1] if found else ""


def transformers_families(python: Interpreter | None, table: str = "FOR_CAUSAL_LM_") -> set[str]:
    """Return the values of `model_type` in one of the tables behind transformers' auto classes."""
    source = read_source(python, "transformers/models/auto/modeling_auto.py")
    return set(re.findall(r'\(\s*"([^"]+)",', table_in(source, f"MODEL_{table}MAPPING_NAMES")))


def needs_custom_code(checkpoint: Checkpoint) -> Support:
    message = (
        f"{checkpoint.kind} needs custom code (trust_remote_code), which the harness never runs."
    )
    return Support(False, message, _USE_A_SERVER)


def transformers_support(python: Interpreter | None, checkpoint: Checkpoint) -> Support:
    """Return whether the transformers worker runs the checkpoint in this interpreter."""
    if not (families := transformers_families(python)):
        return UNCHECKED
    kind = checkpoint.kind
    if kind.family in WITHOUT_STANDARD_CACHE:
        message = f"{kind} does not use transformers' standard cache, which the harness needs."
        return Support(False, message, _USE_A_SERVER)
    if kind.family in families:
        return Support(True, f"transformers supports {kind}.")
    if kind.has_custom_code:
        return needs_custom_code(checkpoint)
    message = f'The installed transformers has no causal language model of type "{kind.family}".'
    remedy = 'Check "model_type" in config.json, upgrade transformers, or use a server with --url.'
    return Support(False, message, remedy)
