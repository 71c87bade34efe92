"""Find the reference's Clip nodes that a quantiser replaced with the limits of an integer range."""

import math
import re

import onnx

from ..variants import constants_of

_QUANTISER_SUFFIX = re.compile(r"_(quantized|QuantizeLinear_(In|Out)put)$")


class FloatClips:
    """The constant bounds of the reference graph's Clip nodes."""

    def __init__(self, reference: onnx.ModelProto) -> None:
        constants = constants_of(reference)
        self._bounds: dict[str, tuple[float, float]] = {}
        for node in reference.graph.node:
            if node.op_type == "Cast" and node.input[0] in constants:
                constants[node.output[0]] = constants[node.input[0]]
            if node.op_type == "Clip" and all(it in constants for it in node.input[1:] if it):
                given = {it.name: it.f for it in node.attribute}  # The form before opset 11.
                inputs = zip(("min", "max"), node.input[1:], strict=False)
                given |= {end: float(constants[name].item()) for end, name in inputs if name}
                self._bounds[node.output[0]] = (
                    given.get("min", -math.inf),
                    given.get("max", math.inf),
                )

    def folded_into(
        self, quantiser: onnx.NodeProto, low: float, high: float, step: float
    ) -> tuple[float, float] | None:
        """Return the bounds of the Clip that a QuantizeLinear node with this range stands for."""
        names = {_QUANTISER_SUFFIX.sub("", it) for it in (quantiser.input[0], quantiser.output[0])}
        for name, (least, most) in self._bounds.items():
            # Calibration may not reach a bound, so the range can be narrower than the Clip.
            if name in names and least - step <= low and high <= most + step:
                return least, most
        for least, most in self._bounds.values():
            # A rounded zero point moves the range, but does not change its width.
            if abs(low - least) <= step and math.isclose(high - low, most - least, rel_tol=1e-4):
                return least, most
        return None
