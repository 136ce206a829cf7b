"""The precision policy: which type each tensor has. Types are named as both frameworks name them."""

from dataclasses import dataclass

from common.config.schema import Group, PrecisionConfig

BYTES = {"bfloat16": 2, "float32": 4, "float64": 8}
SHORT_NAMES = {"bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


@dataclass(frozen=True)
class Precision:
    wide: str  # the residual stream, norms, logits, gradient sums, master weights and moments
    bf16_groups: tuple[Group, ...]
    reduce: str
    fp8_groups: tuple[Group, ...] = ()  # their products take FP8 operands; what they keep and give has their own type

    @classmethod
    def of(cls, config: PrecisionConfig, device: str) -> "Precision":
        in_bf16 = config.compute == "bf16" or (config.compute == "auto" and device != "cpu")
        wide = "float64" if config.compute == "fp64" else "float32"
        reduce = "bfloat16" if config.reduce == "bf16" else wide
        return cls(wide, config.bf16_layers if in_bf16 else (), reduce, config.fp8_layers)

    def dtype(self, group: Group | None) -> str:
        return "bfloat16" if group in self.bf16_groups else self.wide

    @property
    def muon(self) -> str:
        """Its iteration needs few digits, so it follows the blocks' own products."""
        return "bfloat16" if {"qkv", "wo", "mlp"} <= set(self.bf16_groups) else self.wide

    @property
    def attention(self) -> str:
        return self.dtype("qkv")
