"""Read what kind of model a config describes, and check that the model generates text."""

from dataclasses import dataclass
from typing import Any

from ..errors import Refusal, Refused
from .architecture.config import text_config

NOT_A_TEXT_MODEL = "not_a_text_model"

_GENERATING_CLASSES = ("ForCausalLM", "LMHead", "ForConditionalGeneration", "GenerationDecoder")
# transformers also loads these families as causal models, with a random head if there is none.
_ENCODERS = (
    "bert bert-generation big_bird camembert data2vec-text electra ernie megatron-bert reformer "
    "rembert roberta roberta-prelayernorm roc_bert roformer xlm-roberta xlm-roberta-xl xmod"
)
_ENCODER_DECODER_KEYS = ("num_decoder_layers", "encoder_layers")


@dataclass(frozen=True)
class ModelKind:
    """The entries of a config by which a runtime chooses its code for the model."""

    family: str
    """The config's "model_type"."""
    classes: tuple[str, ...]
    """The config's "architectures"."""
    has_custom_code: bool
    rope_type: str

    def __str__(self) -> str:
        return self.classes[0] if self.classes else self.family


def read_kind(config: dict[str, Any]) -> ModelKind:
    listed, text = config.get("architectures"), text_config(config)
    classes = [it for it in listed if isinstance(it, str)] if isinstance(listed, list) else []
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    rope_type = (rope.get("rope_type") or rope.get("type")) if isinstance(rope, dict) else None
    family = str(config.get("model_type"))
    return ModelKind(family, tuple(classes), "auto_map" in config, str(rope_type or "default"))


def require_text_generation(config: dict[str, Any], name: str) -> None:
    """Raise Refused if the model is an encoder, an encoder-decoder or has no language head."""
    kind = read_kind(config)
    described = f"{name} ({kind})"
    has_encoder = any(key in config for key in _ENCODER_DECODER_KEYS)
    if config.get("is_encoder_decoder", has_encoder):
        message = f"{described} is an encoder-decoder. Such text models are not supported."
    elif kind.family in _ENCODERS.split() and not config.get("is_decoder"):
        message = f"{described} is an encoder. It does not generate text."
    elif kind.classes and not _has_language_head(kind.classes, config.get("auto_map")):
        message = f"{described} has no language-model head. It does not generate text."
    else:
        return
    remedy = "Name its task with --task, or give a decoder-only language model or an ONNX file."
    raise Refused(Refusal(NOT_A_TEXT_MODEL, message, remedy))


def _has_language_head(classes: tuple[str, ...], custom_code: object) -> bool:
    if isinstance(custom_code, dict) and "AutoModelForCausalLM" in custom_code:
        return True  # Custom code can give its class any name.
    return any(part in each for each in classes for part in _GENERATING_CLASSES)
