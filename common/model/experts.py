"""A mixture of experts, as far as both backends share it: the balance loss, and the load.

For each token, a router gives every expert a probability, and the likeliest few compute it. Left alone, a router comes
to favour some experts, which then learn faster and are favoured more. The balance loss (Fedus et al. 2021) works
against that. For one sequence in one layer it is

    experts x the sum over experts of (its share of the choices) x (its mean probability)

which is 1 when both are even. Only the probabilities have a gradient. Both factors are sums over tokens, so each rank
reports its own, as `routing`: [layers with experts, 2, rows, experts], the counts over the summed probabilities. Once
the ranks of a sequence have added up their counts, each has its own term of the loss, which is the same on any layout.
"""

from typing import Any

from common.config.schema import Config
from common.model.layers import layer_kinds

ROOM = 1.25  # in JAX's messages to the experts, over an even share


def expert_layers(config: Config) -> int:
    return sum(kind.experts for kind in layer_kinds(config.model))


def balance_factor(config: Config, step_rows: int) -> float:
    """Times a whole sequence's counts, times a rank's summed probabilities. The ranks of tp all have the same."""
    model = config.model
    choices_by_tokens = config.data.seq_len**2 * model.experts_per_token
    terms = expert_layers(config) * step_rows * config.parallel.tp
    return config.loss.balance_weight * model.n_experts / choices_by_tokens / terms


def fullest_load(counts: Any) -> float:
    """From a step's counts, [layers, experts]: the tokens of the fullest expert of any layer, over the mean."""
    return float(counts.max() / counts.mean())
