"""Pipeline stages: which layers each one holds, and the order of its passes and transfers.

Each stage has its own dp x cp x tp ranks and a run of the layers. A micro-batch goes forward through the stages, and
its gradient comes back. After a few forward passes to fill the pipeline, a stage takes one forward and one backward
pass in turn (1F1B, Narayanan et al. 2021). So stage `s` keeps the activations of at most `pp - s` micro-batches:

    stage 0    F0 F1 F2 .  .  B0 F3 B1 .  B2 .  B3
    stage 1    .  F0 F1 .  B0 F2 B1 F3 B2 .  B3
    stage 2    .  .  F0 B0 F1 B1 F2 B2 F3 B3

Two neighbours post the messages between them in one order, so one connection serves both ways. Nor does the order
deadlock if every pass first waits for all that its rank has posted, as the loading of a GPU kernel can. The other
exchanges lie within a pass and within a stage, whose ranks all follow one list.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from common.config.schema import Config, ModelConfig
from common.model.cache import cached_by_plugins
from common.model.flops import active_size
from common.model.layers import layer_kinds
from common.model.lora import TOKEN_ROWS
from common.model.parameters import Parameter

_OF_THE_EMBEDDING = ("embed", TOKEN_ROWS["embed"])


@dataclass(frozen=True)
class Stage:
    index: int
    count: int
    layers: range
    ties_embeddings: bool

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1

    def holds(self, entry: Parameter) -> bool:
        if entry.layer is not None:
            return entry.layer in self.layers
        if entry.leaf in _OF_THE_EMBEDDING:
            return self.is_first or (self.is_last and self.ties_embeddings)
        return self.is_last

    def shares(self, entry: Parameter) -> bool:
        """Both ends hold a tied embedding. They add up its gradients, and so make the same update."""
        return self.count > 1 and self.ties_embeddings and entry.name in _OF_THE_EMBEDDING


def stages_of(config: Config) -> list[Stage]:
    model, count = config.model, config.parallel.pp
    edges = _edges(layer_costs(model, config.data.seq_len), count) if count > 1 else (0, model.n_layers)
    return [Stage(index, count, range(*ends), model.tie_embeddings) for index, ends in enumerate(pairwise(edges))]


@cached_by_plugins
def layer_costs(model: ModelConfig, length: int) -> tuple[float, ...]:
    """A token's FLOPs in each layer, as if all weights trained. The last one's include the head."""
    kinds, by_kind = layer_kinds(model), {}
    for kind in set(kinds):
        weights = sum(active_size(entry, model) for entry in kind.parameters(model) if entry.group)
        by_kind[kind] = 6 * weights + sum(part.flops_per_token(model, np.array([float(length)])) for part in kind.parts)
    *costs, last = (by_kind[kind] for kind in kinds)
    return *costs, last + 6 * model.vocab_size * model.d_model


@lru_cache(maxsize=64)
def _edges(costs: Sequence[float], count: int) -> tuple[int, ...]:
    """The cut whose costliest stage is the cheapest. Early stages keep more activations, so spare layers go last."""
    before = np.array([*accumulate(costs, initial=0)])
    spans = before - before[:, None]  # [first, stop]
    spans[np.tril_indices(len(before))] = np.inf  # a stage has at least one layer
    least = [spans[:, -1]]  # by the stages that are left, the costliest of them from each layer on
    for _ in range(count - 1):
        least.append(np.maximum(spans, least[-1]).min(axis=1))
    edges = [0]
    for rest in reversed(least[:-1]):
        edges.append(int(np.maximum(spans[edges[-1]], rest).argmin()))
    return *edges, len(costs)


class Forward(NamedTuple):
    micro_batch: int


class Backward(NamedTuple):
    micro_batch: int


class Trade(NamedTuple):
    """With a neighbouring stage. Activations go to the next one, and their gradients to the one before."""

    peer: int
    sends: int | None = None  # a micro-batch's number
    receives: int | None = None


Op = Forward | Backward | Trade


@lru_cache(maxsize=8)  # every step asks
def schedule(pp: int, micro_batches: int, ahead: bool = True) -> tuple[tuple[Op, ...], ...]:
    """By stage. With `ahead`, a stage asks for its next activations before the backward pass that can hide them.

    Without it, each trade mirrors one of its neighbour's, which suits a transport that blocks.
    """
    lists = (_of_stage(stage, pp, micro_batches, ahead) for stage in range(pp))
    return tuple(tuple(op for op in ops if not isinstance(op, Trade) or _is_real(op, pp)) for ops in lists)


def _of_stage(stage: int, pp: int, count: int, ahead: bool) -> Iterator[Op]:
    before, after, lead = stage - 1, stage + 1, pp - 1 - stage

    def if_any(number: int) -> int | None:
        return number if number < count else None

    for number in range(min(lead, count)):
        yield from (Trade(before, receives=number), Forward(number), Trade(after, sends=number))
    yield Trade(before, receives=if_any(lead))
    for number in range(count):
        newest, following = if_any(number + lead), if_any(number + lead + 1)
        if newest is not None:
            yield Forward(newest)
        yield Trade(after, sends=newest, receives=number)
        if ahead:
            yield from (Trade(before, receives=following), Backward(number), Trade(before, sends=number))
        else:
            yield from (Backward(number), Trade(before, sends=number, receives=following))


def _is_real(trade: Trade, pp: int) -> bool:
    return 0 <= trade.peer < pp and (trade.sends, trade.receives) != (None, None)


def in_one_order(pp: int, micro_batches: int) -> Iterator[tuple[int, Op]]:
    """For one process that drives all stages. Each in turn goes on until it would receive what has not been sent."""
    waiting = [list(reversed(ops)) for ops in schedule(pp, micro_batches, ahead=False)]
    sent = set()
    while any(waiting):
        for stage, ops in enumerate(waiting):
            while ops:
                op = ops.pop()
                if not isinstance(op, Trade):
                    yield stage, op
                elif op.sends is not None:
                    sent.add((stage, op.peer, op.sends))
                    ops.append(op._replace(sends=None))
                    yield stage, op._replace(receives=None)
                elif op.receives is not None and (op.peer, stage, op.receives) not in sent:
                    ops.append(op)
                    break


def bubble(pp: int, micro_batches: int) -> float:
    """The share of a step in which a stage is idle, if all stages cost the same."""
    return (pp - 1) / (micro_batches + pp - 1)
