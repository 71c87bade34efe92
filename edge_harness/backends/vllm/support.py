"""Which architectures vLLM runs."""

import re

from ...models.checkpoint import Checkpoint
from ...planning.support import UNCHECKED, Support
from ...routes.interpreters.interpreter import Interpreter
from ..support import needs_custom_code, read_source, table_in, transformers_families

_GENERATING = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")


def vllm_support(python: Interpreter | None, checkpoint: Checkpoint) -> Support:
    registry = read_source(python, "vllm/model_executor/models/registry.py")
    if not (supported := _keys(registry, *_GENERATING)):
        return UNCHECKED
    kind = checkpoint.kind
    in_transformers = kind.family in transformers_families(python)
    if kind.has_custom_code and not (in_transformers or _reads_config(python, kind.family)):
        return needs_custom_code(checkpoint)
    if supported.intersection(kind.classes):
        return Support(True, f"vLLM supports {kind}.")
    if in_transformers:
        message = f"vLLM has no code of its own for {kind}, and will try transformers' code."
        return Support(None, message)
    remedy = "Upgrade vLLM, or choose another --route."
    return Support(False, f"The installed vLLM does not support {kind}.", remedy)


def _reads_config(python: Interpreter | None, family: str) -> bool:
    """Return whether vLLM or its transformers has a config class, so no custom code is needed."""
    own = table_in(read_source(python, "vllm/transformers_utils/config.py"), "_CONFIG_REGISTRY")
    is_own = re.search(rf'\b{re.escape(family)}(=|":)', own)
    return bool(is_own) or family in transformers_families(python, table="")


def _keys(source: str, *tables: str) -> set[str]:
    text = "".join(table_in(source, name) for name in tables)
    return set(re.findall(r'^    "(\w+)":', text, re.MULTILINE))
