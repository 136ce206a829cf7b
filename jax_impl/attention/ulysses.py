"""Ulysses (Jacobs et al. 2023). torch_impl/attention/ulysses.py matches it.

An all-to-all turns a share of the tokens with all heads into all of the group's tokens with a share of the heads, and
another takes the results back. The heads go in groups, one under another's attention: see common/mesh/pieces.py.
XLA keeps one transfer in flight, so the next group's inputs and the last one's results are one message.

Parts of a message are [R, B, T, H, K], where R is the ranks of the all-to-all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import jax
import jax.numpy as jnp
from jax import Array

from common.mesh.pieces import ALL_HEADS, HeadGroup
from jax_impl.attention.kernels.interface import Gradients
from jax_impl.attention.transport import Transport
from jax_impl.products import widen

Arrays = list[Array]


@dataclass(frozen=True)
class Ulysses:
    transport: Transport
    groups: tuple[HeadGroup, ...] = ALL_HEADS

    def forward(self, attend: Callable[..., Array], q: Array, k: Array, v: Array) -> tuple[Array, list[Arrays]]:
        """The output; and each group's output, queries, and any new keys and values, by heads."""
        kept: list[Arrays] = []
        keys: Arrays = []

        def of_group(_number: int, arrived: Arrays, _in_flight: Arrays) -> Arrays:
            keys[:] = arrived[1:] or keys
            out = attend(arrived[0], *keys)
            kept.append([out, *arrived])
            return [out]

        (out,) = self._in_groups(of_group, [q], [k, v])
        return out, kept

    def backward(
        self, back: Callable[..., Gradients], lses: Arrays, dout: Array, kept: list[Arrays], again: Arrays
    ) -> Gradients:
        """From what `forward` has `kept`, or else from the output, queries, keys and values by tokens, sent `again`."""
        keys: Arrays = []
        sums: Arrays = []

        def of_group(number: int, arrived: Arrays, in_flight: Arrays) -> Arrays:
            dout, out, q, *new_keys = arrived + kept[number] if kept else arrived
            keys[:] = new_keys or keys
            dq, *dkeys = back(in_flight, q, *keys, out, lses[number], dout)
            sums[:] = dkeys if new_keys else [widen(total) + term for total, term in zip(sums, dkeys, strict=True)]
            return [dq, *(x.astype(dq.dtype) for x in sums if self.groups[number].is_last_with_keys)]

        dq, dk, dv = self._in_groups(of_group, [dout, *again[:2]], again[2:])
        return dq, dk, dv

    def _in_groups(self, compute: Callable[..., Arrays], like_queries: Arrays, like_keys: Arrays) -> Arrays:
        """Brings each group's heads of these to `compute`, and its results back to their tokens."""
        ranks = self.transport.layout.all_to_all_size

        def heads_of(x_BTHK: Array, heads: slice) -> Array:
            return jnp.moveaxis(x_BTHK.reshape(*x_BTHK.shape[:2], ranks, -1, x_BTHK.shape[3]), 2, 0)[:, :, :, heads]

        leaving = [
            [heads_of(x, group.queries) for x in like_queries]
            + [heads_of(x, group.keys) for x in like_keys if group.is_first_with_keys]
            for group in self.groups
        ]
        arrived = self._exchange(leaving[0])
        results: Arrays = []
        returned: list[Arrays] = []
        for number, following in enumerate([*leaving[1:], []]):
            arrived, following, results = jax.lax.optimization_barrier((arrived, following, results))
            both = self._exchange(following + results)
            by_heads = [jnp.moveaxis(x, 0, 1).reshape(x.shape[1], -1, *x.shape[3:]) for x in arrived]
            results = [jnp.stack(jnp.split(x, ranks, axis=1)) for x in compute(number, by_heads, both)]
            both, results = jax.lax.optimization_barrier((both, results))
            arrived = both[: len(following)]
            returned.append(both[len(following) :])
        returned.append(self._exchange(results))
        joined = [jnp.concatenate([one[i] for one in returned if i < len(one)], axis=3) for i in range(len(results))]
        return [jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], -1, x.shape[4]) for x in joined]

    def _exchange(self, parts: Sequence[Array]) -> Arrays:
        if not parts:
            return []
        edges = list(accumulate(x.shape[3] for x in parts[:-1]))
        return list(jnp.split(self.transport.all_to_all(jnp.concatenate(parts, axis=3)), edges, axis=3))
