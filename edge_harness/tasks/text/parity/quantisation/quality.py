"""Compare a model's predictions with the source's, and with those of its own weights in float."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from .....config.cache import CACHE_VARIABLE, cache_folder
from .....models.checkpoint import VALUE_BYTES, Checkpoint
from .....models.dequantised.checkpoint import TensorCheck
from .....models.dequantised.tensors import CannotMap
from .....models.gguf.weights import GgufWeights
from .....models.model import Model
from .....sessions.distribution import Distribution
from .....sessions.text import TextEngine
from ....checks import ParityMetric
from ..references import SourceScorer
from .dequantising import dequantised_checkpoint
from .fixed_text import Predictions
from .source_cache import source_distributions

# docs/quantisation.md has the measurements behind these bounds.
_LEAST_BOUND = 0.001
_ROUNDING_FACTOR = 3.0
_TENSORS_SHOWN = 3
# Below this, float32's rounding decides the value, and `compare` would report its changes.
_LEAST_RECORDED = 1e-7


@dataclass(frozen=True)
class Divergence:
    """The KL divergence of one model's predictions from a reference's, in nats."""

    positions: int
    mean: float
    p99: float
    max: float
    top1: float
    """The share of positions at which both choose the same token."""
    bound: float | None = None

    @classmethod
    def of(
        cls, rows: list[Distribution], reference: list[Distribution], bound: float | None = None
    ) -> Self:
        pairs = list(zip(rows, reference, strict=True))
        each = np.array([own.divergence_from(expected) for own, expected in pairs])
        same = sum(own.top_token == expected.top_token for own, expected in pairs)
        mean, p99, most = map(float, (each.mean(), np.percentile(each, 99), each.max()))
        return cls(len(pairs), mean, p99, most, same / len(pairs), bound)

    def breach(self) -> str | None:
        if math.isnan(self.mean):
            return "the model's logits are not all finite"
        if self.bound is not None and self.mean > self.bound:
            return f"the KL divergence is {self.mean:.3g}, over {self.bound:.3g}"
        return None


@dataclass
class QuantisationQuality:
    """The evidence of what a model's precision costs, and of whether it explains the errors."""

    definition: str | None = None
    not_measured: str | None = None
    source: Divergence | None = None
    dequantised: Divergence | None = None
    activation_rounding: float | None = None
    """The divergence that rounding the activations alone causes in the dequantised reference."""
    why_no_bound: str | None = None
    tensors: TensorCheck | None = None
    unverified: str | None = None
    """Why a check that applies to this model could not be made."""

    def metrics(self) -> list[ParityMetric]:
        found = [
            ParityMetric(name, max(seen.mean, _LEAST_RECORDED), "nats", "lower", self.definition)
            for name, seen in (("kl_source", self.source), ("kl_dequantised", self.dequantised))
            if seen and math.isfinite(seen.mean)
        ]
        if seen := self.source:
            found.append(ParityMetric("top1_source", seen.top1, "", "higher", self.definition))
        return found

    def breaches(self) -> list[str]:
        found = []
        if damaged := self.tensors and self.tensors.damaged:
            more = f"; and {rest} more" if (rest := len(damaged[_TENSORS_SHOWN:])) else ""
            found.append(
                "Weights differ from the source's by more than their format allows: "
                f"{'; '.join(damaged[:_TENSORS_SHOWN])}{more}. "
                "Check --reference, and download or quantise the model again."
            )
        if breach := self.source and self.source.breach():
            found.append(f"Out of bounds against the source model on the fixed text: {breach}.")
        elif not damaged and (breach := self.dequantised and self.dequantised.breach()):
            found.append(
                f"Out of bounds against the model's own dequantised weights: {breach}. "
                "Quantisation does not explain this. Check the runtime and the model's settings, "
                "such as its RoPE base."
            )
        return found

    def __str__(self) -> str:
        lines = [f"KL was not measured. {self.not_measured}"] if self.not_measured else []
        if seen := self.source:
            lines.append(
                f"KL {seen.mean:.2g} from the source model, and {seen.top1:.1%} top-1 agreement, "
                f"on {seen.positions} positions of a fixed text"
            )
        if seen := self.dequantised:
            bound = f"bound {seen.bound:.2g}" if seen.bound else f"no bound: {self.why_no_bound}"
            lines.append(f"KL {seen.mean:.2g} from its own dequantised weights ({bound})")
        if (tensors := self.tensors) and tensors.not_checked:
            lines.append(f"the tensors were not checked: {tensors.not_checked}")
        elif tensors:
            total = sum(tensors.formats.values())
            lines.append(f"{total - len(tensors.damaged)} of {total} tensors match the source's")
        return "\n".join(lines)


async def measure_quality(
    engine: TextEngine, predictions: Predictions, source: Model, scorer: SourceScorer
) -> QuantisationQuality:
    """Compare the predictions with the references. This replaces the model in `scorer`."""
    quality = QuantisationQuality(not_measured=predictions.why_missing)
    if rows := predictions.rows:
        text = predictions.tokens, predictions.start
        expected = await source_distributions(scorer, source.files, *text)
        is_exact = engine.precision == "float32" and engine.route.uses_cpu_provider
        quality.source = Divergence.of(rows, expected, _LEAST_BOUND if is_exact else None)
        quality.definition = predictions.definition
    model = engine.loaded_model
    if model and not isinstance(model.weights, Checkpoint) and engine.plan.dtype not in VALUE_BYTES:
        try:
            await _compare_dequantised(quality, engine, predictions, source, scorer)
        except CannotMap as error:
            quality.tensors = TensorCheck(not_checked=str(error))
            if (own := model.architecture.layers) != (layers := source.architecture.layers):
                quality.tensors.damaged.append(f"there are {own} layers, and not {layers}")
        except OSError as error:
            quality.unverified = (
                f"The dequantised weights could not be written to {cache_folder()} ({error}). "
                f"Free some disk space there, or set {CACHE_VARIABLE} to another folder."
            )
    return quality


async def _compare_dequantised(
    quality: QuantisationQuality,
    engine: TextEngine,
    predictions: Predictions,
    source: Model,
    scorer: SourceScorer,
) -> None:
    model = engine.loaded_model
    assert model
    quality.why_no_bound = _why_no_bound(engine, model, source)
    async with dequantised_checkpoint(model, source, scorer.worker) as (folder, tensors, blocks):
        quality.tensors = tensors
        if not predictions.rows:
            quality.unverified = None if quality.why_no_bound else predictions.why_missing
            return
        text, bound = (predictions.tokens, predictions.start), None
        await scorer.load(folder)
        expected = await scorer.distributions(*text)
        if not quality.why_no_bound:
            await scorer.round_activations(blocks)
            rounding = Divergence.of(await scorer.distributions(*text), expected).mean
            quality.activation_rounding = rounding
            bound = _LEAST_BOUND + _ROUNDING_FACTOR * rounding
        quality.dequantised = Divergence.of(predictions.rows, expected, bound)


def _why_no_bound(engine: TextEngine, model: Model, source: Model) -> str | None:
    """Return why a correct engine may be further from the reference than its rounding explains."""
    target, is_gguf = engine.plan.target, isinstance(model.weights, GgufWeights)
    if not (engine.route.uses_cpu_provider and target and target.is_x86_linux):
        return "none has been measured for this kind of device"
    cache = engine.route.settings.kv_dtype if is_gguf else model.weights.float_type
    if cache not in ((None, "float16", "float32") if is_gguf else ("float32",)):
        return f"none has been measured for a {cache} KV cache"
    if is_gguf and engine.max_model_len > (source.rope_switch() or math.inf):
        return "llama.cpp uses LongRoPE's long factors from the first token"
    if source.files.json("config.json").get("attn_logit_softcapping"):
        return "some versions of transformers leave out the attention's soft cap"
    return None
