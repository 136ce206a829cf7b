"""LoRA (Hu et al. 2021): a frozen matrix W acts as W + scale B A, where only the thin A and B train.

Projections that share an input are stacked in one matrix here. Each still has an adapter of its own, as in PEFT.

The rows of `lora.tokens` in the embedding and the head train too. What is stored is each row's change. It starts at
zero, so a run begins as its base, and weight decay draws a row back to the base's and not to zero.
"""

from dataclasses import replace

import numpy as np

from common.config.schema import PROJECTIONS, LoraConfig, ModelConfig
from common.errors import InputError
from common.model.layers import LayerKind, stock_kinds
from common.model.parameters import Adapter, Parameter, matrix
from common.model.parts.experts import SHARED

TOKEN_ROWS = {"embed": "lora_embed_rows", "head": "lora_head_rows"}  # by a frozen matrix, the leaf of its changes


def with_adapters(block: list[Parameter], model: ModelConfig) -> list[Parameter]:
    """The block's rows, frozen, and then the adapters'."""
    if not model.lora.rank:
        return block
    frozen = [replace(entry, trains=False, adapters=_adapters_of(entry, block, model)) for entry in block]
    return frozen + [thin for entry in frozen for thin in _thin_matrices(entry, model.lora.rank)]


def own_projections(model: ModelConfig) -> list[str]:
    """Those of this model that a Llama lacks."""
    rows = (entry for kind in dict.fromkeys(stock_kinds(model)) for entry in kind.parameters(model))
    names = dict.fromkeys(name.removeprefix(SHARED) for entry in rows for name in entry.projections)
    return [name for name in names if name not in PROJECTIONS]


def with_token_rows(entry: Parameter, model: ModelConfig) -> list[Parameter]:
    """A parameter outside the blocks, and the changes to its rows of `lora.tokens`. Every rank has all of those."""
    if not model.lora.rank:
        return [entry]
    rows = [replace(entry, trains=False)]
    if entry.leaf in TOKEN_ROWS and (ids := trained_tokens(model)):
        shape = (len(ids), model.d_model)
        rows.append(Parameter(TOKEN_ROWS[entry.leaf], shape, entry.group, init="zeros", cut_by_fsdp=False))
    return rows


def _adapters_of(entry: Parameter, block: list[Parameter], model: ModelConfig) -> tuple[Adapter | None, ...]:
    targets = model.lora.targets
    if entry.experts and entry.is_matrix:  # as in PEFT, an expert's gate and up have one between them
        return (Adapter(f"lora_{entry.leaf}_a", f"lora_{entry.leaf}_b"),) if "experts" in targets else ()
    names: list[str | None] = [
        name if name.removeprefix(SHARED) in targets else None for name in dict.fromkeys(entry.projections)
    ]
    is_plugins_linear = not (entry.projections or entry.parts) and entry.group and len(entry.shape) == 2
    if is_plugins_linear and "plugins" in targets:
        names = [f"{entry.leaf}2" if _clashes(entry, block, model) else entry.leaf]
    return tuple(Adapter(f"lora_{name}_a", f"lora_{name}_b") if name else None for name in names) if any(names) else ()


def _clashes(entry: Parameter, block: list[Parameter], model: ModelConfig) -> bool:
    """Whether a stock projection's adapter has this matrix's name: in this block, or with other rows in another."""
    for stock in LayerKind().parameters(model):
        if entry.leaf in stock.projections:
            shape = (stock.part_rows[stock.projections.index(entry.leaf)], stock.shape[1])
            is_alike = (entry.shape, entry.group, entry.tp_axis) == (shape, stock.group, stock.tp_axis)
            return not is_alike or any(entry.leaf in other.projections for other in block)
    return False


def _thin_matrices(entry: Parameter, rank: int) -> list[Parameter]:
    """B starts at zero, so a new adapter changes nothing. They are too small to be worth FSDP's gathers."""
    if entry.experts:
        return [thin for adapter in entry.adapters if adapter for thin in _of_experts(entry, adapter, rank)]
    thin = []
    for adapter, parts in zip(entry.adapters, entry.projection_parts, strict=False):
        if adapter:
            a = matrix(adapter.a, rank, entry.shape[1], entry.group)
            b = replace(matrix(adapter.b, sum(parts), rank, entry.group), parts=parts if len(parts) > 1 else ())
            # The one that has the axis which parallel.tp cuts in the matrix is cut alike.
            thin.append(replace(a, init="uniform", cut_by_fsdp=False, tp_axis=1 if entry.tp_axis == 1 else None))
            thin.append(replace(b, init="zeros", cut_by_fsdp=False, tp_axis=0 if entry.tp_axis == 0 else None))
    return thin


def _of_experts(entry: Parameter, adapter: Adapter, rank: int) -> list[Parameter]:
    """Each expert's lie under those of the one before. tp cuts both, so that they have their matrix's holders."""
    count, (rows, columns) = entry.experts, entry.shape
    a = replace(matrix(adapter.a, count * rank, columns, entry.group), init="uniform", parts=(rank,) * count, tp_axis=1)
    b = replace(matrix(adapter.b, rows, rank, entry.group), init="zeros", parts=entry.parts)
    return [replace(thin, experts=count, cut_by_fsdp=False) for thin in (a, b)]


def trained_tokens(model: ModelConfig) -> list[int]:
    """The ids whose rows train, in the order in which their changes are stored."""
    ids = sorted(set(model.lora.tokens)) if model.lora.rank else []
    if ids and ids[-1] >= model.vocab_size:
        raise InputError(
            f"lora.tokens has the id {ids[-1]}, but the model has rows only for 0 to {model.vocab_size - 1}; "
            "drop that id, or start from a model whose embedding has been resized"
        )
    return ids


def token_slots(model: ModelConfig) -> np.ndarray:
    """For each id, its place among the `trained_tokens`; one past the last if it is not among them."""
    ids = trained_tokens(model)
    slots = np.full(model.vocab_size, len(ids), np.int32)
    slots[ids] = np.arange(len(ids))
    return slots


def untuned(model: ModelConfig) -> ModelConfig:
    """With no adapter, and nothing frozen."""
    return replace(model, lora=LoraConfig(), freeze=())
