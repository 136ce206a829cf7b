"""The counts of one rank's step, in the same form for both backends."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Tally:
    matmuls: int = 0
    matmul_flops: float = 0
    attention_flops: float = 0  # 4 a visible pair and element forward, 8 backward; causal squares count as half
    bytes_by_exchange: Counter[str] = field(default_factory=Counter)  # of the whole tensors that take part
    graphs: int = 0  # compiled
    # "post NAME", "wait NAME" and "kernel", as they happen. In JAX, "exposed NAME" is a hop that nothing can hide.
    order: list[str] = field(default_factory=list)

    def add_attention(self, q_shape: tuple[int, ...], keys: int, causal: bool, backward: bool, times: int = 1) -> None:
        batch, queries, heads, size = q_shape
        self.attention_flops += times * (8 if backward else 4) * batch * queries * keys * heads * size / (1 + causal)
