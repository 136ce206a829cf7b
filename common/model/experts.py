"""A mixture of experts, as far as both backends share it: the balance loss, and the load.

For each token, a router gives every expert a probability, and the likeliest few compute it. Left alone, a router comes
to favour some experts, which then learn faster and are favoured more. The balance loss (Fedus et al. 2021) works
against that. For one sequence in one layer it is

    experts x the sum over experts of (its share of the choices) x (its mean probability)

which is 1 when both are even. Sigmoid scores count as probabilities once they are scaled to add up to 1.
Only the probabilities have a gradient. Both factors are sums over tokens, so each rank
reports its own, as `routing`: [layers with experts, 2, rows, experts], the counts over the summed probabilities. Once
the ranks of a sequence have added up their counts, each has its own term of the loss, which is the same on any layout.
Padding is routed like any token, but is in neither sum.
"""

from typing import Any

import numpy as np

from common.config.schema import Config
from common.model.layers import layer_kinds

ROOM = 1.25  # in JAX's messages to the experts, over an even share
LEAST_SHARES = 1e-20  # the sum by which a token's shares are divided, should all its sigmoids vanish
ADAPTER_ALIGNMENT = 16  # zeros widen the rank of the experts' adapters to this, for the grouped kernels


def expert_layers(config: Config) -> int:
    return sum(kind.experts for kind in layer_kinds(config.model))


def balance_factors(config: Config, filled: np.ndarray) -> np.ndarray:
    """For each row of a step, from its tokens before the padding. Times its counts, times a rank's probabilities.

    The ranks of tp all have the same routing. A row of padding alone is no sequence, and has no part in the mean.
    """
    model = config.model
    choices_by_tokens = np.maximum(filled, 1.0) ** 2 * model.experts_per_token
    terms = expert_layers(config) * max(1, int(np.count_nonzero(filled))) * config.parallel.tp
    return config.loss.balance_weight * model.n_experts / choices_by_tokens / terms


def fullest_load(counts: Any) -> float:
    """From a step's counts, [layers, experts]: the tokens of the fullest expert of any layer, over the mean."""
    return float(counts.max() / counts.mean())
