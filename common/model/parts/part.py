"""What a part states about itself. The parameter table, the FLOP count, the planner and the banner ask it."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from common.config.schema import Group, ModelConfig
from common.model.parameters import BIAS, Parameter, gain, matrix


class Widths(NamedTuple):
    """The elements that one token takes in each tensor which a part may keep for its backward pass."""

    queries: float = 0  # attention's output is as wide
    keys: float = 0  # the values are the same
    log_sum_exp: float = 0
    hidden: float = 0  # each of the gate, the up projection and their product
    dispatched: float = 0  # the copies that go to the experts; their results are as wide


class Part(ABC):
    @abstractmethod
    def parameters(self, model: ModelConfig) -> list[Parameter]:
        """In the order of its forward pass, from its norm on."""

    @abstractmethod
    def widths(self, model: ModelConfig) -> Widths: ...

    def flops_per_token(self, model: ModelConfig, lengths: np.ndarray) -> float:
        """Forward and backward, in documents of these lengths. Its matrices' products are counted from their rows."""
        return 0.0

    def describe(self, model: ModelConfig) -> str | None:
        """For the banner, if it is not as in a Llama."""
        return None


def between_norms(model: ModelConfig, branch: str, rows: list[Parameter]) -> list[Parameter]:
    """A branch's parameters, with the gains of `model.norms` around them."""
    before = [] if model.norms == "post" else [gain(f"{branch}_norm", model.d_model)]
    after = [] if model.norms == "pre" else [gain(f"{branch}_post_norm", model.d_model)]
    return [*before, *rows, *after]


def from_stream(model: ModelConfig, leaf: str, group: Group, **rows: int) -> list[Parameter]:
    """The Linear that begins a branch. Projections that share this input are stacked in it, under their names."""
    weight = matrix(leaf, sum(rows.values()), model.d_model, group)
    return _with_bias(model, replace(weight, parts=tuple(rows.values()), projections=tuple(rows)))


def into_stream(model: ModelConfig, leaf: str, group: Group, projection: str, columns: int) -> list[Parameter]:
    """The Linear that ends a branch."""
    weight = matrix(leaf, model.d_model, columns, group)
    return _with_bias(model, replace(weight, projections=(projection,), ends_branch=True, tp_axis=1))


def _with_bias(model: ModelConfig, weight: Parameter) -> list[Parameter]:
    return with_bias(weight) if weight.group in model.biases else [weight]


def with_bias(weight: Parameter) -> list[Parameter]:
    bias = Parameter(weight.leaf + BIAS, weight.shape[:1], init="zeros")
    return [replace(weight, bias=bias.leaf), as_bias_of(weight, bias)]


def as_bias_of(weight: Parameter, bias: Parameter) -> Parameter:
    """tp cuts it as it cuts the matrix's rows. The experts' is always cut, so that it has their matrices' holders."""
    is_cut = weight.tp_axis == 0 or weight.experts
    return replace(bias, parts=weight.parts, experts=weight.experts, tp_axis=0 if is_cut else None)
