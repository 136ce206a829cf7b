"""The FP8 recipe, which both backends follow (Micikevicius et al. 2022, with a scale for each tensor).

A Linear has three products: its output, and the gradients of its input and of its weight. All three take FP8 operands
and sum in fp32. Inputs and weights are e4m3, which has more digits, and gradients are e5m2, which has more range.

A tensor's scale is the power of two that brings its largest magnitude into [TOP, 2 TOP). So no value can overflow, and
scaling is exact. A value's rounding then depends on the rest of its tensor only if it is under about 1e-4 of the
largest (4e-9 for a gradient), which keeps the run nearly the same however the mesh cuts the tensors. A tensor that is
not finite gets an infinite scale, so the step is not finite either, and is skipped.
"""

from common.config.schema import Config
from common.errors import InputError

FORWARD, GRADIENT = "float8_e4m3fn", "float8_e5m2"
TOP = {FORWARD: 2.0**7, GRADIENT: 2.0**14}  # the types end at 448 and at 57,344
SMALLEST_MAGNITUDE = 2.0**-50  # stands in for that of a tensor of zeros; two scales still multiply within fp32
EXPONENT_BITS = 0x7F800000  # of an fp32. Alone, they give the power of two at or under its magnitude
_FIRST_CAPABILITY = (8, 9)


def require_fp8(config: Config, card: str, capability: tuple[int, ...] | None) -> None:
    """`capability` is NVIDIA's compute capability. Other makers' cards have none, and other FP8 types."""
    groups = config.precision.fp8_layers
    if groups and (capability is None or capability < _FIRST_CAPABILITY):
        raise InputError(
            f"precision.fp8_layers={','.join(groups)} needs an NVIDIA card with FP8 (L40S, H100 or later), "
            f"and this is {card}; use --precision.fp8_layers=none"
        )
