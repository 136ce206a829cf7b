"""How the blocks run in training: recomputed, compiled and offloaded. None of it changes a result."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from common.config.schema import Config
from common.model.layers import LayerKind, layer_kinds
from common.plugins import may_mix_tokens, through_plugins
from common.step.choices import compiles_chunks_apart, fetches_ahead
from torch_impl.attention.op import ATTENTION
from torch_impl.linear import Runtime, Weights
from torch_impl.model import Block, Context, RunBlock, run_block
from torch_impl.offload import Offload
from torch_impl.tracing import named


def block_runs(runtime: Runtime, config: Config, device: torch.device) -> list[RunBlock]:
    """For each layer. Those of one kind share their compiled program."""
    speed = config.speed
    block_class = through_plugins("torch_block", Block, apply=config.model.takes_plugins)
    run = _run_on_all_tokens if runtime.tp.size > 1 and may_mix_tokens(block_class, Block) else run_block
    kept = [ATTENTION] if speed.recompute == "selective" else []
    whole = partial(runtime.compile(_recomputing(run, speed.recompute, kept)), block_class)

    @cache
    def run_of(kind: LayerKind) -> RunBlock:
        if not (kind.experts or kind.recurrent or compiles_chunks_apart(config)):
            return whole
        own: list[Any] = [] if kind.recurrent else [*kept]  # looking for attention would slow each of its launches
        if kind.experts:  # a near tie could fall the other way the second time, and meet other experts
            own.append(torch.ops.aten.topk.default)
        return partial(_recomputing(run, speed.recompute, own), _compiled_in_parts(block_class, runtime, kind))

    runs = [*map(run_of, layer_kinds(runtime.model))]
    if speed.offload:
        offload = Offload(device, len(runs), fetches_ahead(config))
        runs = [partial(offload.run, layer, one) for layer, one in enumerate(runs)]
    return [named(f"layer {layer}")(one) for layer, one in enumerate(runs)]


def _run_on_all_tokens(
    block_class: type[Block], kind: LayerKind, weights: Weights, x_BTD: Tensor, context: Context
) -> tuple[Tensor, Tensor | None]:
    """For a plugin's attention under tp; see parallel/tensor.py."""
    x_BTD, routing = run_block(block_class, kind, weights.on_all_tokens(), weights.tp.gather(x_BTD), context)
    return weights.tp.own_tokens(x_BTD).contiguous(), routing


def _recomputing(run: Callable, recompute: str, kept: list[Any]) -> Callable:
    """It keeps only its input and the results of these operations."""
    if recompute == "none":
        return run
    keep = partial(create_selective_checkpoint_contexts, kept)

    def keeping_input(*arguments: Any) -> Any:
        return checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=False)

    def keeping_more(*arguments: Any) -> Any:
        return checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=False, context_fn=keep)

    return keeping_more if kept else keeping_input


def _compiled_in_parts(block_class: type[Block], runtime: Runtime, kind: LayerKind) -> type[Block]:
    """For a block that is not one graph. The experts' shapes follow the router, and a recurrence is a long loop."""
    mixer = ("_delta_inputs", "_delta_output") if kind.recurrent else ("_attention_branch",)
    methods = {name: runtime.compile(getattr(block_class, name)) for name in (*mixer, "_mlp_branch", "_shared_expert")}
    return type("CompiledInParts", (block_class,), methods)
