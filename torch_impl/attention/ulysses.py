"""Ulysses (Jacobs et al. 2023). jax_impl/attention/ulysses.py matches it.

An all-to-all turns a share of the tokens with all heads into all of the group's tokens with a share of the heads, and
another takes the results back. The heads go in groups, one under another's attention: see common/mesh/pieces.py.

Parts of a message are [R, B, T, H, K], where R is the ranks of the all-to-all.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from common.mesh.pieces import ALL_HEADS, HeadGroup
from torch_impl.attention.kernels.interface import Gradients
from torch_impl.parallel.group import Group
from torch_impl.products import widen

Tensors = list[Tensor]


@dataclass(frozen=True)
class Ulysses:
    ranks: Group
    groups: tuple[HeadGroup, ...] = ALL_HEADS

    def forward(
        self, attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, keeps: bool = False
    ) -> tuple[Tensor, Tensors]:
        """The output; and if it `keeps` them, each group's output, queries, and any new keys and values, by heads."""
        kept: Tensors = []
        keys: Tensors = []

        def of_group(_: int, arrived: Tensors) -> Tensors:
            keys[:] = arrived[1:] or keys
            out = attend(arrived[0], *keys)
            if keeps:
                kept.extend([out, *arrived])
            return [out]

        (out,) = self._in_groups(of_group, [q], [k, v])
        return out, kept

    def kept_heads(self) -> list[int]:
        """Of each tensor that `forward` keeps, on all ranks together."""
        kept = []
        for group in self.groups:
            kept += [group.queries, group.queries]
            if group.is_first_with_keys:
                kept += [group.keys, group.keys]
        return [self.ranks.size * (heads.stop - heads.start) for heads in kept]

    def backward(
        self, back: Callable[..., Gradients], lses: Tensors, dout: Tensor, kept: Tensors, again: Tensors
    ) -> Gradients:
        """From what `forward` has `kept`, or else from the output, queries, keys and values by tokens, sent `again`."""
        kept = list(kept)
        keys: Tensors = []
        sums: Tensors = []

        def of_group(number: int, arrived: Tensors) -> Tensors:
            group = self.groups[number]
            if kept:
                arrived += [kept.pop(0) for _ in range(4 if group.is_first_with_keys else 2)]
            dout, out, q, *new_keys = arrived
            keys[:] = new_keys or keys
            dq, *dkeys = back(q, *keys, out, lses[number], dout)
            sums[:] = dkeys if new_keys else [widen(total) + term for total, term in zip(sums, dkeys, strict=True)]
            return [dq, *(x.to(dq.dtype) for x in sums if group.is_last_with_keys)]

        dq, dk, dv = self._in_groups(of_group, [dout, *again[:2]], again[2:])
        return dq, dk, dv

    def _in_groups(
        self, compute: Callable[[int, Tensors], Tensors], like_queries: Tensors, like_keys: Tensors
    ) -> Tensors:
        """Brings each group's heads of these to `compute`, and its results back to their tokens."""
        ranks = self.ranks.size

        def send(group: HeadGroup) -> Callable[[], Tensors]:
            chosen = [(x, group.queries) for x in like_queries]
            chosen += [(x, group.keys) for x in like_keys if group.is_first_with_keys]
            return self._post([x.unflatten(2, (ranks, -1)).movedim(2, 0)[:, :, :, heads] for x, heads in chosen])

        arriving = send(self.groups[0])
        returning = []
        for number in range(len(self.groups)):
            by_heads = [x.transpose(0, 1).contiguous().flatten(1, 2) for x in arriving()]
            if number + 1 < len(self.groups):
                arriving = send(self.groups[number + 1])
            results = compute(number, by_heads)
            returning.append(self._post([x.unflatten(1, (ranks, -1)).transpose(0, 1) for x in results]))
        returned = [[x.movedim(0, 2) for x in arrival()] for arrival in returning]
        return [torch.cat([one[i] for one in returned if i < len(one)], 3).flatten(2, 3) for i in range(len(results))]

    def _post(self, parts: Tensors) -> Callable[[], Tensors]:
        heads = [x.shape[3] for x in parts]
        arrival = self.ranks.post_all_to_all(torch.cat(parts, dim=3).contiguous(), "heads")
        return lambda: list(arrival().split(heads, dim=3))
