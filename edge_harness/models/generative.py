"""Check that a config describes a decoder-only model that generates text."""

from typing import Any

from ..errors import Refusal, Refused

NOT_A_TEXT_MODEL = "not_a_text_model"

_GENERATING_CLASSES = ("ForCausalLM", "LMHead", "ForConditionalGeneration", "GenerationDecoder")
# transformers also loads these families as causal models, with a random head if there is none.
_ENCODERS = (
    "bert bert-generation big_bird camembert data2vec-text electra ernie megatron-bert reformer "
    "rembert roberta roberta-prelayernorm roc_bert roformer xlm-roberta xlm-roberta-xl xmod"
)
_ENCODER_DECODER_KEYS = ("num_decoder_layers", "encoder_layers")


def model_classes(config: dict[str, Any]) -> list[str]:
    """Return the class names under "architectures"."""
    listed = config.get("architectures")
    return [it for it in listed if isinstance(it, str)] if isinstance(listed, list) else []


def require_text_generation(config: dict[str, Any], name: str) -> None:
    """Raise Refused if the model is an encoder, an encoder-decoder or has no language head."""
    classes, family = model_classes(config), str(config.get("model_type"))
    described = f"{name} ({classes[0] if classes else family})"
    has_encoder = any(key in config for key in _ENCODER_DECODER_KEYS)
    if config.get("is_encoder_decoder", has_encoder):
        message = f"{described} is an encoder-decoder. Such text models are not supported."
    elif family in _ENCODERS.split() and not config.get("is_decoder"):
        message = f"{described} is an encoder. It does not generate text."
    elif classes and not _has_language_head(classes, config.get("auto_map")):
        message = f"{described} has no language-model head. It does not generate text."
    else:
        return
    remedy = "Give a decoder-only language model as --model, or this model's ONNX graph file."
    raise Refused(Refusal(NOT_A_TEXT_MODEL, message, remedy))


def _has_language_head(classes: list[str], custom_code: object) -> bool:
    if isinstance(custom_code, dict) and "AutoModelForCausalLM" in custom_code:
        return True  # Custom code can give its class any name.
    return any(part in each for each in classes for part in _GENERATING_CLASSES)
