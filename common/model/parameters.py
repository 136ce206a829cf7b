"""The parameter table. Both models, the initial weights, the optimizers and the checkpoints are built from it."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from common.config.schema import Group, ModelConfig

INIT_STD = 0.02
_INIT_BLOCK = 2**16

Kind = Literal["weights", "exp_avg", "exp_avg_sq"]
MOMENTS: tuple[Kind, ...] = ("exp_avg", "exp_avg_sq")
KINDS: tuple[Kind, ...] = ("weights", *MOMENTS)


@dataclass(frozen=True)
class Parameter:
    leaf: str  # its attribute in the block or in the model
    shape: tuple[int, ...]  # a Linear is (out, in)
    group: Group | None = None  # the precision group; None is never bf16
    layer: int | None = None

    @property
    def name(self) -> str:
        return self.leaf if self.layer is None else f"layers.{self.layer}.{self.leaf}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        """Matrices decay and start random; norm gains do not decay and start at one."""
        return len(self.shape) > 1


# Elements `start` to `stop` of a flattened parameter, or of one of its moments. Every way to start a run is one of
# these, so a backend has a single way to load, and a rank reads only what it holds.
StateReader = Callable[[Kind, Parameter, int, int], np.ndarray]


def block_parameters(model: ModelConfig) -> list[Parameter]:
    """Projections that share an input are stacked into one matrix: q over k over v, and gate over up."""
    width, head = model.d_model, model.head_dim
    head_norms = [Parameter("q_norm", (head,)), Parameter("k_norm", (head,))] if model.qk_norm else []
    return [
        Parameter("attn_norm", (width,)),
        Parameter("qkv", ((model.n_heads + 2 * model.n_kv_heads) * head, width), "qkv"),
        *head_norms,
        Parameter("wo", (width, model.n_heads * head), "wo"),
        Parameter("mlp_norm", (width,)),
        Parameter("gate_up", (2 * model.ffn_hidden, width), "mlp"),
        Parameter("down", (width, model.ffn_hidden), "mlp"),
    ]


def parameters(model: ModelConfig) -> list[Parameter]:
    """In the order of the forward pass."""
    table = (model.vocab_size, model.d_model)
    blocks = [replace(entry, layer=layer) for layer in range(model.n_layers) for entry in block_parameters(model)]
    head = [] if model.tie_embeddings else [Parameter("head", table, "head")]
    return [Parameter("embed", table), *blocks, Parameter("final_norm", (model.d_model,)), *head]


def initial_state(seed: int) -> StateReader:
    def read(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
        if not parameter.is_matrix:
            return np.ones(stop - start, np.float32)
        name_key = int.from_bytes(hashlib.sha256(parameter.name.encode()).digest()[:8], "little")
        # A generator for each block, so that a shard costs only its own size.
        blocks = [
            np.random.default_rng((seed, name_key, block)).standard_normal(_INIT_BLOCK, np.float32)
            for block in range(start // _INIT_BLOCK, (stop - 1) // _INIT_BLOCK + 1)
        ]
        return INIT_STD * np.concatenate(blocks)[start % _INIT_BLOCK :][: stop - start]

    return with_zero_moments(read)


def with_zero_moments(read: StateReader) -> StateReader:
    def read_weights(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
        return read(kind, parameter, start, stop) if kind == "weights" else np.zeros(stop - start, np.float32)

    return read_weights


def read_whole(read: StateReader, kind: Kind, parameter: Parameter) -> np.ndarray:
    return read(kind, parameter, 0, parameter.size).reshape(parameter.shape)


def stack_name(parameter: Parameter) -> str:
    """JAX stacks a block's parameter over the layers, and stores it under this name."""
    return parameter.leaf if parameter.layer is None else f"layers.{parameter.leaf}"
