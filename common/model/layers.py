"""The layer table: what each block is. Blocks of one kind have the same parameters and run the same code."""

from dataclasses import dataclass

from common.config.schema import ModelConfig
from common.errors import InputError
from common.plugins import through_plugins


@dataclass(frozen=True)
class LayerKind:
    rope: bool = True  # False: its queries and keys are not rotated
    tag: str = ""  # a plugin's own name for a kind


PLAIN = LayerKind()


def layer_kinds(model: ModelConfig) -> list[LayerKind]:
    kinds = through_plugins("layer_kinds", [PLAIN] * model.n_layers, model)
    if len(kinds) != model.n_layers:
        raise InputError(f"the plugin's layer_kinds gave {len(kinds)} kinds; give one for each of {model.n_layers}")
    return kinds


def all_alike(model: ModelConfig) -> bool:
    return len(set(layer_kinds(model))) == 1
