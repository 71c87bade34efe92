"""Read how a model pools and truncates, from the files that sentence-transformers saves."""

import json
from typing import Any

from ...errors import Refusal, Refused
from ...models.files import ModelFiles, unreadable

_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_DEFAULT_TOKENS, _SMALLEST_BUCKET = 512, 32


def embedding_options(files: ModelFiles, source: ModelFiles | None) -> dict[str, Any]:
    """Return the options of the worker code. A file that the model lacks comes from its source."""

    def owner(file: str) -> ModelFiles:
        return source if source and not files.has(file) else files

    def read(file: str) -> dict[str, Any]:
        return owner(file).optional_json(file)

    modules, own = _modules(owner("modules.json")), read("sentence_bert_config.json")
    stated = [
        own.get("max_seq_length"),
        read("tokenizer_config.json").get("model_max_length"),
        _positions(read("config.json")),
    ]
    limits = [it for it in stated if isinstance(it, int) and 2 < it < 1 << 24]
    most = limits[0] if stated[0] in limits else min(limits, default=_DEFAULT_TOKENS)
    return {
        "pooling": _pooling(read("1_Pooling/config.json"), files.name),
        "normalises": "Normalize" in modules,
        "lower_case": bool(own.get("do_lower_case")),
        "max_tokens": most,
        "buckets": [*(it for n in range(12) if (it := _SMALLEST_BUCKET * 4**n) < most), most],
    }


def _positions(config: dict[str, Any]) -> object:
    """Return the tokens that the position table covers. RoBERTa's kind skips its first two rows."""
    rows, family = config.get("max_position_embeddings"), str(config.get("model_type"))
    skips = family in ("roberta", "xlm-roberta", "camembert", "mpnet")
    return rows - 2 * skips if isinstance(rows, int) else None


def _modules(files: ModelFiles) -> list[str]:
    try:
        listed = json.loads(files.text("modules.json")) if files.has("modules.json") else []
        kinds = [module["type"].rpartition(".")[2] for module in listed]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise unreadable(f"modules.json of {files.name} is not a list of modules.") from None
    for kind in sorted({*kinds} - {"Transformer", "Pooling", "Normalize"}):
        message = f"{files.name} has a {kind} module, which feature-extraction cannot run."
        remedy = 'Export the whole model to ONNX, and check that file with "edge-harness place".'
        raise Refused(Refusal("architecture_unsupported", message, remedy))
    return kinds


def _pooling(config: dict[str, Any], name: str) -> list[str]:
    named = config.get("pooling_mode") or [it for k, it in _POOLING_KEYS.items() if config.get(k)]
    modes = named if isinstance(named, list) else [named]
    if not all(mode in _POOLING_KEYS.values() for mode in modes):
        remedy = f"Set pooling_mode to one of: {', '.join(_POOLING_KEYS.values())}."
        raise unreadable(f"1_Pooling/config.json of {name} names an unknown pooling.", remedy)
    return modes or ["mean"]
