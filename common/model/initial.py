"""Initial weights. They depend on the seed and the parameter's name alone, so every mesh and backend starts alike."""

import hashlib
import math

import numpy as np

from common.config.schema import ModelConfig
from common.model.parameters import Kind, Parameter, StateReader, with_zero_moments

INIT_STD = 0.02
_BLOCK = 2**16


def initial_std(entry: Parameter, model: ModelConfig) -> float:
    """With depth scaling, as in GPT-2, the sum of the 2 x n_layers branches starts at one size at any depth."""
    branches = 2 * model.n_layers if model.init_depth_scaling and entry.ends_branch else 1
    return (model.init_std or INIT_STD) / math.sqrt(branches)


def _from_uniform(draws: np.ndarray, parameter: Parameter) -> np.ndarray:
    """From draws between -1 and 1. DeltaNet's heads start as Mamba-2's do, with memories of one to 1,000 tokens."""
    if parameter.init == "log_rates":  # of 1 to 16
        return np.log(8.5 + 7.5 * draws)
    if parameter.init == "steps":  # whose softplus is 0.001 to 0.1
        return np.log(np.expm1(10 ** (draws - 2)))
    return draws / math.sqrt(parameter.shape[-1])  # as PEFT starts an adapter


def initial_state(seed: int) -> StateReader:
    def read(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
        if parameter.init in ("ones", "zeros"):
            return np.full(stop - start, parameter.init == "ones", np.float32)
        name_key = int.from_bytes(hashlib.sha256(parameter.name.encode()).digest()[:8], "little")
        if parameter.init != "normal":
            draws = np.random.default_rng((seed, name_key)).uniform(-1, 1, parameter.size)[start:stop]
            return _from_uniform(draws, parameter).astype(np.float32)
        # A generator for each block, so that a shard costs only its own size.
        blocks = [
            np.random.default_rng((seed, name_key, block)).standard_normal(_BLOCK, np.float32)
            for block in range(start // _BLOCK, (stop - 1) // _BLOCK + 1)
        ]
        return (parameter.std or INIT_STD) * np.concatenate(blocks)[start % _BLOCK :][: stop - start]

    return with_zero_moments(read)
