"""The layer table: what each block is. Blocks of one kind have the same parameters and run the same code."""

from collections import Counter
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import cycle, islice

from common.config.schema import ModelConfig
from common.errors import InputError
from common.model.parameters import Parameter
from common.model.parts.attention import Attention
from common.model.parts.delta_net import DeltaNet
from common.model.parts.experts import Experts
from common.model.parts.latent import LatentAttention
from common.model.parts.mlp import Mlp
from common.model.parts.part import Part
from common.plugins import through_plugins
from common.wording import count_of


@dataclass(frozen=True)
class LayerKind:
    rope: bool = True  # False: its queries and keys are not rotated
    tag: str = ""  # a plugin's own name for a kind
    mixer: Attention | DeltaNet = Attention()  # noqa: RUF009  the part that mixes tokens
    ffn: Mlp | Experts = Mlp()  # noqa: RUF009  the part that takes each token alone
    frozen: tuple[str, ...] = ()  # patterns of the leaves that train.freeze names in this layer

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.mixer, self.ffn

    @property
    def window(self) -> int:
        return self.mixer.window if isinstance(self.mixer, Attention) else 0

    @property
    def latent(self) -> bool:
        return isinstance(self.mixer, LatentAttention)

    @property
    def recurrent(self) -> bool:
        return isinstance(self.mixer, DeltaNet)

    @property
    def experts(self) -> bool:
        return isinstance(self.ffn, Experts)

    def parameters(self, model: ModelConfig) -> list[Parameter]:
        return [entry for part in self.parts for entry in part.parameters(model)]


def stock_kinds(model: ModelConfig) -> list[LayerKind]:
    """As without any plugin."""
    return list(_stock_kinds(model))


@lru_cache(maxsize=8)  # the planner asks thousands of times
def _stock_kinds(model: ModelConfig) -> list[LayerKind]:
    patterns = (
        model.rope_layers or [True],
        model.windows or [0],
        model.expert_layers or [True],
        model.delta_layers or [False],
    )
    by_layer = islice(zip(*map(cycle, patterns), strict=False), model.n_layers)
    return [
        LayerKind(
            rope or is_recurrent,  # which has no use for it
            mixer=DeltaNet() if is_recurrent else (LatentAttention if model.kv_latent else Attention)(window),
            ffn=Experts() if has_experts and model.n_experts else Mlp(),
        )
        for rope, window, has_experts, is_recurrent in by_layer
    ]


def layer_kinds(model: ModelConfig) -> list[LayerKind]:
    kinds = through_plugins("layer_kinds", stock_kinds(model), model, apply=model.takes_plugins)
    if len(kinds) != model.n_layers:
        raise InputError(
            f"the plugin's layer_kinds gave {count_of(len(kinds), 'kind')}; give one for each of {model.n_layers}"
        )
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


def layers_by_part(model: ModelConfig) -> Counter[Part]:
    """How many layers have each part."""
    return Counter(part for kind in layer_kinds(model) for part in kind.parts)


def recurrent_layers(model: ModelConfig) -> int:
    return sum(kind.recurrent for kind in layer_kinds(model)) if model.is_recurrent else 0


def layers_by_window(model: ModelConfig, length: float) -> Counter[int]:
    """How many layers of attention have each window. One that covers the whole length is none, and counts under 0."""
    return Counter(kind.window if kind.window < length else 0 for kind in layer_kinds(model) if not kind.recurrent)


def narrow_windows(model: ModelConfig, length: int) -> list[int]:
    """Those that hide something in a sequence of this length."""
    return sorted(filter(None, layers_by_window(model, length)))
