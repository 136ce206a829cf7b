"""The layer table: what each block is. Blocks of one kind have the same parameters and run the same code."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from common.config.schema import ModelConfig
from common.errors import InputError
from common.plugins import through_plugins


@dataclass(frozen=True)
class LayerKind:
    rope: bool = True  # False: its queries and keys are not rotated
    tag: str = ""  # a plugin's own name for a kind
    frozen: tuple[str, ...] = ()  # patterns of the leaves that train.freeze names in this layer


PLAIN = LayerKind()


def layer_kinds(model: ModelConfig) -> list[LayerKind]:
    kinds = through_plugins("layer_kinds", [PLAIN] * model.n_layers, model)
    if len(kinds) != model.n_layers:
        raise InputError(f"the plugin's layer_kinds gave {len(kinds)} kinds; give one for each of {model.n_layers}")
    return (
        [replace(kind, frozen=_frozen_in(layer, model)) for layer, kind in enumerate(kinds)] if model.freeze else kinds
    )


def _frozen_in(layer: int, model: ModelConfig) -> tuple[str, ...]:
    """A pattern is a leaf's, a layer's such as `layers.0`, or both."""
    leaves = set()
    for pattern in model.freeze:
        layers, _, leaf = pattern.rpartition(".")
        if not layers or fnmatchcase(f"layers.{layer}", layers):
            leaves.add(leaf)
        elif fnmatchcase(f"layers.{layer}", pattern):
            leaves.add("*")
    return tuple(sorted(leaves))


def all_alike(model: ModelConfig) -> bool:
    return len(set(layer_kinds(model))) == 1
